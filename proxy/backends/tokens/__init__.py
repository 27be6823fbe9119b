"""The backend for workers that take token ids."""
