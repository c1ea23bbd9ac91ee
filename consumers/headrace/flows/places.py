"""Where a part of a flow is in its document."""

Path = tuple[str | int, ...]


def place_of(path: Path) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")
