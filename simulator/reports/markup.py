"""Build HTML, SVG and XML as element trees, so that no name from a user's model can become markup."""

import re
from xml.etree.ElementTree import Element

_NOT_ALLOWED_IN_XML = re.compile("[^\t\n\x20-\x7e\xa0-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def _escape_sequence(character: re.Match[str]) -> str:
    return ascii(character[0]).strip("'")


def visible(text: object) -> str:
    """The text, with Python's escape sequences for the characters that XML and HTML cannot hold."""
    return _NOT_ALLOWED_IN_XML.sub(_escape_sequence, str(text))


def tag(name: str, /, *children: Element | str, **attributes: object) -> Element:
    """An element. Write `class_` for the attribute class, and `text_anchor` for text-anchor."""
    element = Element(name)
    for key, value in attributes.items():
        element.set(key.rstrip("_").replace("_", "-"), visible(value))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif len(element):  # ElementTree keeps text that follows a child in that child's tail
            element[-1].tail = (element[-1].tail or "") + visible(child)
        else:
            element.text = (element.text or "") + visible(child)
    return element


def figure(caption: str, width: float, height: float, marks: list[Element]) -> Element:
    """An SVG picture of these marks, with a caption."""
    view_box = f"0 0 {width} {height}"
    picture = tag("svg", *marks, width=width, height=height, viewBox=view_box, role="img", aria_label=caption)
    return tag("figure", picture, tag("figcaption", caption))
