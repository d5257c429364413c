"""Writes docs/settings.md from the declarations in `kernqd.settings`."""

from dataclasses import fields

from kernqd.settings import Scope, Settings

_OPENING = """# Settings

A setting has one name: `slice_seconds` in the TOML file and in `kernq.local()`, and
`--slice-seconds` as a flag of `kernqd serve`. Flags override the file. Sizes are bytes, or text
such as `"4GiB"`. The local socket is `/run/kernq/kernq.sock` for root, and `kernq/kernq.sock` under
`XDG_RUNTIME_DIR` for others. Under systemd the folders default to the service's own.
"""
_SECTIONS = {
    Scope.START: "## Read at start",
    Scope.RELOAD: "## Read again on SIGHUP",
    Scope.USER: "## For each user\n\nSIGHUP rereads these, and `kernqd user set` overrides them.",
}


def page():
    lines = [_OPENING]
    for scope, heading in _SECTIONS.items():
        lines += [heading, "", "| Setting | Default | Meaning |", "|---|---|---|"]
        for setting in fields(Settings):
            if (about := setting.metadata)["scope"] is scope:
                lines.append(f"| `{setting.name}` | {about['default']} | {about['help']} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
