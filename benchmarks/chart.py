"""Draw the results that `benchmarks.peers --json` wrote, as SVG on standard output.

python -m benchmarks.chart results.json > docs/performance.svg
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from xml.sax.saxutils import escape

WIDTH, LABELS, BARS, ROW, TOP = 640, 130, 440, 26, 44


def drawing(ratios: dict[str, float]) -> Iterator[str]:
    height, scale = TOP + ROW * len(ratios) + 24, BARS / max(*ratios.values(), 1)
    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}"'
    yield ' font-family="sans-serif" font-size="13">'
    yield '<rect width="100%" height="100%" fill="white"/>'
    yield f'<text x="{LABELS}" y="24">Speed over the faster of ONNX Runtime and OpenVINO</text>'
    for n, (name, ratio) in enumerate(ratios.items()):
        y, length = TOP + ROW * n, round(ratio * scale)
        yield f'<text x="{LABELS - 8}" y="{y + 14}" text-anchor="end">{escape(name)}</text>'
        yield f'<rect x="{LABELS}" y="{y}" width="{length}" height="{ROW - 7}" fill="#c8551b"/>'
        yield f'<text x="{LABELS + length + 6}" y="{y + 14}">{ratio:.2f}×</text>'
    level = LABELS + round(scale)
    yield f'<path d="M{level} {TOP - 6}V{height - 22}" stroke="black" stroke-dasharray="4 3"/>'
    yield f'<text x="{level}" y="{height - 7}" text-anchor="middle">the peer</text>'
    yield "</svg>"


if __name__ == "__main__":
    results = json.loads(Path(sys.argv[1]).read_text())
    rows = {
        row["model"]: row["ratio"] for row in results["rows"] if row["headline"] and row["ratio"]
    }
    print(*drawing(rows | {"geometric mean": results["geometric_mean"]}), sep="\n")
