"""Counts bytes in a compiled program's text. Nothing is run.

An instruction reads its operands and writes its result, once for each trip of the loops around it. What is only sliced
counts as the slice, and an update in place as the update. A fused kernel's operands count whole, though it skips the
tokens that are not in use.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator

_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")
_INSTRUCTION = re.compile(r"^ +(ROOT )?%(\S+) = (.+?) ([a-z][a-z-]*)\(([^)]*)\)(.*)$", re.MULTILINE)
_COLLECTIVES = "all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute"
_NO_TRAFFIC = "parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "conditional"
_SLICES = "slice", "dynamic-slice", "gather"
_UPDATE_AT = {"dynamic-update-slice": 1, "scatter": 2}  # which operand holds the new values


@dataclasses.dataclass
class Instruction:
    name: str
    kind: str
    arrays: list[tuple[str, tuple[int, ...]]]  # the dtype and shape of each result
    operands: list["Instruction"]
    attributes: str
    is_root: bool
    written: str  # its operands as they stand in the text; for a parameter, its number

    @property
    def sizes(self) -> list[int]:
        bits = [8 if kind == "pred" else int(re.sub(r"\D", "", kind)) for kind, _ in self.arrays]
        return [math.prod(shape) * x // 8 for (_, shape), x in zip(self.arrays, bits, strict=True)]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def label(self) -> str:
        source = re.search(r'op_name="[^"]*?([^"/]*/?[^"/]*)"', self.attributes)
        return f"{self.kind} {self.arrays[:2]} {source[1] if source else ''}"


class Module:
    """The optimized program for one device."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, list[Instruction]] = {}
        for entry, name, body in re.findall(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL):
            found: dict[str, Instruction] = {}
            for root, own, result, kind, operands, attributes in _INSTRUCTION.findall(body):
                arrays = [(x, tuple(map(int, re.findall(r"\d+", shape)))) for x, shape in _ARRAY.findall(result)]
                inputs = [found[x] for x in re.findall(r"%([\w.-]+)", operands)]
                found[own] = Instruction(own, kind, arrays, inputs, attributes, bool(root), operands)
            self.computations["ENTRY" if entry else name] = list(found.values())

    def called(self, instruction: Instruction) -> list[Instruction]:
        name = re.search(r"\b(?:calls|body|to_apply)=%([\w.-]+)", instruction.attributes)
        return self.computations[name[1]] if name else []

    def largest_loop(self) -> list[Instruction]:
        """The body of the outermost loop that carries the most: in the sampler, one token step."""
        return self.called(max((x for x in self.computations["ENTRY"] if x.kind == "while"), key=lambda x: x.size))

    def executed(self, body: list[Instruction] | None = None, times: int = 1) -> Iterator[tuple[Instruction, int]]:
        """Instructions, each with how often it runs."""
        for x in body or self.computations["ENTRY"]:
            if x.kind in ("while", "call", "async-start"):
                yield from self.executed(self.called(x), times * (self._trips(x) if x.kind == "while" else 1))
            else:
                yield x, times

    def traffic(self, body: list[Instruction] | None = None) -> collections.Counter[str]:
        """Bytes read and written, by instruction."""
        counts = collections.Counter[str]()
        for x, times in self.executed(body):
            if x.kind not in _NO_TRAFFIC and not x.kind.endswith("-done"):
                read = sum(self._read(x, index) for index in range(len(x.operands)))
                counts[x.label] += times * (read + self._written(x))
        return counts

    def products(self) -> collections.Counter[str]:
        """The operations of matrix products, outside fused attention, by the dtype of their factors."""
        counts = collections.Counter[str]()
        for outer, times in self.executed():
            for x in [outer, *(self.called(outer) if outer.kind == "fusion" else [])]:
                summed = re.search(r"lhs_contracting_\w+\W+?([\[{][^\]}]*)", x.attributes)
                if summed and (x.kind == "dot" or "__cublas" in x.attributes):
                    dtype, shape = x.operands[0].arrays[0]
                    depth = math.prod(shape[int(axis)] for axis in re.findall(r"\d+", summed[1]))
                    counts[dtype] += 2 * times * depth * math.prod(x.arrays[0][1])
        return counts

    def collectives(self, body: list[Instruction] | None = None) -> collections.Counter[str]:
        """Bytes of exchanges between devices, by instruction: the larger of what goes in and what comes out."""
        counts, seen = collections.Counter[str](), set()
        for outer, times in self.executed(body):
            for x in [outer, *(self.called(outer) if outer.kind == "fusion" else [])]:
                # The TPU compiler spreads one exchange over several fusions.
                key = id(x) if x is outer else (*re.findall(r"channel_id=\d+", x.attributes), x.label)
                if x.kind.removesuffix("-start") in _COLLECTIVES and key not in seen:
                    seen.add(key)
                    sent = sum(y.size for y in x.operands)
                    echoed = x.kind.endswith("-start") and x.kind != "all-reduce-start"  # It returns its input too.
                    counts[x.label] += times * max(sent, x.size - echoed * sent)
        return counts

    def _trips(self, loop: Instruction) -> int:
        if known := re.search(r"known_trip_count\W+n\W+(\d+)", loop.attributes):
            return int(known[1])
        raise ValueError(f"The compiler does not say how often {loop.name} runs.")

    def _read(self, user: Instruction, index: int) -> int:
        whole = user.operands[index].size
        if user.kind == "fusion":
            inside = self.called(user)
            (parameter,) = (x for x in inside if x.kind == "parameter" and x.written == str(index))
            return self._needed(inside, parameter)
        if index == 0 and user.kind in (*_SLICES, *_UPDATE_AT):
            return user.size if user.kind in _SLICES else 0
        return whole

    def _needed(self, fusion: list[Instruction], value: Instruction) -> int:
        uses = [(x, i) for x in fusion for i, operand in enumerate(x.operands) if operand is value]
        reads = [self._needed(fusion, x) if x.kind == "bitcast" else self._read(x, i) for x, i in uses]
        return value.size if value.is_root else min(value.size, sum(reads))

    def _written(self, instruction: Instruction) -> int:
        inside = self.called(instruction) if instruction.kind == "fusion" else [instruction]
        kept = sum(x.size - x.operands[_UPDATE_AT[x.kind]].size for x in inside if x.kind in _UPDATE_AT)
        return max(instruction.size - kept, 0)
