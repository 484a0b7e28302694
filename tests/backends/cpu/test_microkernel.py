"""The microkernel's tiles, and the machine code of its loop on targets that may not run here."""

import re

import pytest

import firesteel as fs
from firesteel import graph, ops, symbolic
from firesteel.backends.cpu import assembler, microkernel, targets
from firesteel.ops import Window
from tests import graphs

SHAPES = {
    microkernel.Shape(tile.rows, tile.vectors, 16)
    for target in targets.TARGETS.values()
    for tiles in (target.tiles, *dict(target.dots).values())
    for tile in tiles
}


def test_only_the_last_tile_has_a_row_to_spare():
    for shape in SHAPES:
        for total in range(1, 50):
            for heights in (shape.heights(total), shape.heights(symbolic.symbol("rows"))):
                left = total
                while (count := shape.next_height(left)) < left:
                    assert count in heights
                    left -= count
                assert left in heights or left + 1 in heights


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4", "x86-64-v4+zen"])
def test_no_loop_of_products_keeps_a_vector_on_the_stack(target, monkeypatch):
    listings, assemble_all = [], assembler.assemble_all

    def listed(sources, machine, *rest):
        emit = assembler._target_machine(machine).emit_assembly
        listings.extend(emit(assembler.optimize(source, machine)) for source in sources)
        return assemble_all(sources, machine, *rest)

    def weight(*shape):
        return ops.constant(graphs.random(*shape))

    def body(x, rows):
        strided = ops.conv(x, weight(64, 100, 5, 5), [Window(5, 3, 1, 2, 2)] * 2)
        return strided, rows @ weight(500, 256), rows @ weight(500, 240)

    monkeypatch.setattr(assembler, "assemble_all", listed)
    traced = graphs.trace(body, (1, 100, 36, 36), (48, 500))
    fs.build(graph.Network(traced, ["a", "b", "c"]), target=target)
    loops = re.findall(r"^(\S+):\n((?:\t[^j].*\n)+)\tj\w+\t\1$", "".join(listings), re.MULTILINE)
    products = [loop for _, loop in loops if loop.count("vfmadd") >= 32]
    assert len(products) >= 3
    assert not re.findall(r".*(?:%[yz]mm.*%rsp|%rsp.*%[yz]mm).*", "".join(products))
