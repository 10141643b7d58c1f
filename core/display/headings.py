"""Turns the names of tables and columns into headings."""


def heading(name: str) -> str:
    text = name.replace("_", " ")
    return text[:1].upper() + text[1:]
