"""From schemas and tool choices to what a worker enforces, and the check that it did."""
