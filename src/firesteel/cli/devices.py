"""`firesteel devices`."""

import dataclasses

import firesteel as fs
from firesteel.cli import options, terminal


def command(as_json: options.Json = False) -> None:
    """List the devices that can run engines, with their memory and load."""
    found = [(device.name, device.description, device.usage()) for device in fs.devices()]
    if as_json:
        terminal.show_json(
            [
                {"name": name, "description": text, **dataclasses.asdict(x)}
                for name, text, x in found
            ]
        )
        return
    rows = [("Device", "Memory", "Free", "Load", "Description")]
    for name, text, usage in found:
        total, free = map(terminal.byte_text, (usage.total_bytes, usage.free_bytes))
        rows.append((name, total, free, "" if usage.load is None else f"{usage.load:.0%}", text))
    terminal.show_table(rows, "<>>>")
