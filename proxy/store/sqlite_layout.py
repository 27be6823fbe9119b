"""The tables of a SQLite store, as the steps from each version to the next.

Triggers keep the sums, and delete the links that nothing points at any more.
"""

_VERSION_1 = (
    "CREATE TABLE records (name TEXT PRIMARY KEY, expires REAL, size INTEGER, value BLOB)",
    "CREATE INDEX by_expiry ON records (expires)",
    "CREATE TABLE total (size INTEGER)",
    "INSERT INTO total VALUES (0)",
    "CREATE TRIGGER added AFTER INSERT ON records"
    " BEGIN UPDATE total SET size = size + new.size; END",
    "CREATE TRIGGER removed AFTER DELETE ON records"
    " BEGIN UPDATE total SET size = size - old.size; END",
)


def _count(size: str, protected: str, owner: str) -> str:
    return f"""
    INSERT INTO shares VALUES ({protected}, {owner}, {size}), ({protected}, '*', {size})
        ON CONFLICT (protected, owner) DO UPDATE SET size = size + excluded.size;"""


_ADD = _count("new.size", "new.protected", "new.owner")
_SUBTRACT = _count("-old.size", "old.protected", "old.owner")
_RELEASE = """
    DELETE FROM links WHERE name IN (
        WITH RECURSIVE freed (name, parent) AS (
            SELECT '', old.link
            UNION ALL
            SELECT link.name, link.parent FROM freed JOIN links link ON link.name = freed.parent
            WHERE NOT EXISTS (SELECT 1 FROM records WHERE records.link = link.name)
            AND NOT EXISTS (SELECT 1 FROM links WHERE parent = link.name AND name != freed.name)
        ) SELECT name FROM freed
    );"""

_VERSION_2 = (
    "DROP TRIGGER added",
    "DROP TRIGGER removed",
    # Version 1 did not note a record's owner, so all of its records have the same one.
    "ALTER TABLE records ADD COLUMN owner TEXT DEFAULT ''",
    "ALTER TABLE records ADD COLUMN protected INTEGER DEFAULT 0",
    "ALTER TABLE records ADD COLUMN link TEXT",
    "CREATE INDEX by_owner ON records (protected, owner, expires)",
    "CREATE INDEX by_link ON records (link) WHERE link IS NOT NULL",
    # `reach` is the size of a link and of all those before it.
    "CREATE TABLE links"
    " (name TEXT PRIMARY KEY, parent TEXT, owner TEXT, size INTEGER, reach INTEGER, value BLOB)",
    "CREATE INDEX by_parent ON links (parent, name)",
    # The owner `*` has the sums.
    "CREATE TABLE shares (protected INTEGER, owner TEXT, size INTEGER,"
    " PRIMARY KEY (protected, owner)) WITHOUT ROWID",
    "CREATE INDEX by_size ON shares (protected, size)",
    "INSERT INTO shares SELECT 0, '', size FROM total WHERE size > 0",
    "INSERT INTO shares SELECT 0, '*', size FROM total WHERE size > 0",
    "DROP TABLE total",
    "CREATE TRIGGER emptied AFTER UPDATE ON shares WHEN new.size = 0"
    " BEGIN DELETE FROM shares WHERE protected = new.protected AND owner = new.owner; END",
    f"CREATE TRIGGER added AFTER INSERT ON records BEGIN {_ADD} END",
    f"CREATE TRIGGER removed AFTER DELETE ON records BEGIN {_SUBTRACT} {_RELEASE} END",
    f"CREATE TRIGGER replaced AFTER UPDATE ON records BEGIN {_SUBTRACT} {_ADD} {_RELEASE} END",
    f"CREATE TRIGGER linked AFTER INSERT ON links BEGIN {_count('new.size', '0', 'new.owner')} END",
    "CREATE TRIGGER unlinked AFTER DELETE ON links"
    f" BEGIN {_count('-old.size', '0', 'old.owner')} END",
    "UPDATE records SET protected = 1 WHERE name GLOB 'approval:*'",
)

STEPS = (_VERSION_1, _VERSION_2)
