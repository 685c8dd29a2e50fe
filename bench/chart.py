"""The GPU suite's ratios as an SVG bar chart, in colours that show on light and dark pages."""

import math
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from bench import results
from bench.suite import Row

INK, SUITE, OUTSIDE = "#767d86", "#2f81f7", "#2da44e"
BARS_WIDTH, ROW_HEIGHT, LETTER_WIDTH = 420, 22, 7


def _add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> None:
    spelled = {key.replace("_", "-"): str(value) for key, value in attributes.items()}
    SubElement(parent, tag, spelled).text = text and "".join(filter(str.isprintable, text))


def _label(row: Row) -> str:
    model, batch = results.model_and_batch(row)
    return f"{model.rpartition(':')[2]}, batch {batch}"


def draw(rows: list[Row]) -> str:
    """Of the fp16 cases that were built with no policy. One that does not count has no bar."""
    chosen = [
        row
        for row in rows
        if (row["suite"], row["precision"]) == ("gpu", "fp16") and "tactics" not in row
    ]
    groups = {
        title: group for title, group in results.grouped(chosen).items() if results.ratios(group)
    }
    if not groups:
        raise ValueError("there is no fp16 GPU case to chart")
    left = LETTER_WIDTH * max(len(_label(row)) for row in chosen) + 12
    most = max(1.0, *(max(results.ratios(group)) for group in groups.values()))
    scale = BARS_WIDTH / (math.ceil(most * 2) / 2)
    svg = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "role": "img", "fill": INK})
    svg.attrib |= {"font-family": "system-ui, sans-serif", "font-size": "13"}
    _add(svg, "title", "Tempra's speed over the best peer's")

    y = 0
    for title, group in groups.items():
        heading = f"{results.mean_ratio(group):.2f} times the best peer's speed (geometric mean)"
        _add(svg, "text", heading, x=0, y=y + 16, font_weight=600, font_size=14)
        _add(svg, "text", title, x=0, y=y + 34)
        top = y = y + 46
        for row in group:
            ratio = results.ratio(row)
            width = round((ratio or 0) * scale, 1)
            _add(svg, "text", _label(row), x=left - 8, y=y + 15, text_anchor="end")
            if ratio:
                colour = OUTSIDE if results.is_outside(row) else SUITE
                _add(svg, "rect", x=left, y=y + 3, width=width, height=16, rx=2, fill=colour)
            value = f"{ratio:.2f}" if ratio else "does not count"
            _add(svg, "text", value, x=round(left + max(width, scale) + 6, 1), y=y + 15)
            y += ROW_HEIGHT
        peer = round(left + scale, 1)
        _add(svg, "line", x1=peer, x2=peer, y1=top, y2=y + 4, stroke=INK, stroke_dasharray="3 2")
        _add(svg, "text", "best peer", x=peer, y=y + 18, text_anchor="middle")
        y += 32

    width = max(left + BARS_WIDTH + 48, LETTER_WIDTH * max(map(len, groups)))
    svg.attrib |= {"width": str(width), "height": str(y), "viewBox": f"0 0 {width} {y}"}
    indent(svg)
    return tostring(svg, encoding="unicode") + "\n"
