"""A stdio MCP server on fastmcp whose tool commits before it writes. See docs/guides/fences.md."""

import json
import os
import sqlite3
from contextlib import closing
from urllib.request import Request, urlopen

from fastmcp import Context, FastMCP

server = FastMCP("notes")


def commit(context: Context) -> int:
    """Raises unless the gateway allows the write now. Over HTTP the permit is in a header."""
    meta = context.request_context.meta if context.request_context else None
    headers = {"Authorization": f"Bearer {(meta or {})['leasegate/permit']}"}
    url = os.environ["LEASEGATE_URL"] + "/permits/commit"
    with urlopen(Request(url, b'{"action": "write"}', headers), timeout=30) as answer:
        return int(json.load(answer)["fencing_number"])


@server.tool
def save(doc: str, text: str, context: Context) -> str:
    number = commit(context)
    with closing(sqlite3.connect("notes.db")) as notes, notes:
        notes.execute("CREATE TABLE IF NOT EXISTS notes (doc PRIMARY KEY, text, number)")
        # A write that was granted earlier, and is late, replaces no newer one.
        saved = notes.execute(
            "INSERT INTO notes VALUES (?1, ?2, ?3) "
            "ON CONFLICT DO UPDATE SET text = ?2, number = ?3 WHERE number < ?3",
            (doc, text, number),
        )
        return "saved" if saved.rowcount else "superseded"


server.run(show_banner=False)
