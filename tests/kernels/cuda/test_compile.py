"""The compile layer: NVRTC builds every kernel for every architecture, and the SASS is read."""

import re
import struct
from itertools import accumulate, pairwise, product

import numpy as np
import pytest
from machine_code import compiled, disassembled, registers, shallow_turn, spins, tile_start
from oracle import FORMATS

from trisolve._backends.cuda.planner.layout import BLOCK_COLUMNS, GROUP_COLUMNS, THREADS
from trisolve._backends.cuda.source import KernelSpec, read

pytestmark = pytest.mark.cuda_tools

COMPLEX = np.dtype(np.complex128), np.dtype(np.complex64)
PAIRS = [*product(map(np.dtype, FORMATS), repeat=2), *product(COMPLEX, repeat=2)]
SPECS = [KernelSpec("direct", *pair) for pair in PAIRS]
# The planned kernel takes its four variants in turn, so that each format meets all of them.
VARIANTS = [*product([False, True], repeat=2)]
SPECS += [
    KernelSpec("planned", *pair, columns, *VARIANTS[(at + at // 4 + turn) % 4])
    for turn, columns in enumerate([1, 1, BLOCK_COLUMNS])
    for at, pair in enumerate(PAIRS)
]
# float64 needs the most registers, so it gets every variant in every width.
SPECS += [KernelSpec("planned", *PAIRS[0], c, *own) for c in GROUP_COLUMNS for own in VARIANTS]
SPECS = [*dict.fromkeys(SPECS)]
SPECS += [KernelSpec("products", *pair) for pair in PAIRS if pair[0] == pair[1]]
SPECS += map(KernelSpec, ("convert", "values", "paths", "residual", "probe"))
SPECS += map(KernelSpec, ("positions", "tilings", "runs", "encode"))
WIDENED = [[*map(np.dtype, pair)] for pair in ("dd", "fd", "DD", "FD")]
SPECS += [KernelSpec(file, *pair) for file, pair in product(("krylov", "measures"), WIDENED)]
SPECS += [
    KernelSpec("incomplete", *pair, modified=modified)
    for pair, modified in product(WIDENED, (False, True))
]

# A use of each primitive, with the types of a, b, c and the result r, and the PTX that it must be.
PRIMITIVES = {
    "float a, double r: r = float_to_double(a)": "cvt.f64.f32 r, a",
    "double a, float r: r = double_to_float(a)": "cvt.rn.f32.f64 r, a",
    "u16 a, float r: r = half_to_float(a)": "cvt.f32.f16 r, a",
    "float a, float b, u32 r: r = floats_to_halves(a, b)": "cvt.rn.f16x2.f32 r, a, b",
    "float a, float b, u32 r: r = floats_to_bfloats(a, b)": "cvt.rn.bf16x2.f32 r, a, b",
    "u32 a, u32 b, u32 r: r = smaller(a, b)": "min.u32 r, a, b",
    "float a, u32 r: r = bits_of(a)": "mov.b32 r, a",
    "double a, u64 r: r = bits_of(a)": "mov.b64 r, a",
    "double a, double r: r = square_root(a)": "sqrt.rn.f64 r, a",
    "char *a, int r: prefetch(a)": "prefetch.global.L2 [a]",
}
for real, kind in ("float", "f32"), ("double", "f64"):
    for call, instruction in {
        "sum(a, b)": f"add.rn.{kind} r, a, b",
        "product(a, b)": f"mul.rn.{kind} r, a, b",
        "quotient(a, b)": f"div.rn.{kind} r, a, b",
        "inverse(a)": f"rcp.rn.{kind} r, a",
        "negated(a)": f"neg.{kind} r, a",
        "fused(a, b, c)": f"fma.rn.{kind} r, a, b, c",
    }.items():
        PRIMITIVES[f"{real} a, {real} b, {real} c, {real} r: r = {call}"] = instruction
for word, (address, scope) in product(
    ("u16", "u32", "u64"), [("char *a", "gpu"), ("u32 a", "cta.shared")]
):
    found, loaded = ("Extended", "s16") if word == "u16" else (word, word)
    PRIMITIVES[f"{address}, {found} r: load_relaxed(a, r)"] = f"ld.relaxed.{scope}.{loaded} r, [a]"
    stored = f"st.relaxed.{scope}.{word} [a], b"
    PRIMITIVES[f"{address}, {word} b, int r: store_relaxed(a, b)"] = stored
BEFORE_SM_80 = {"float a, u16 r: r = float_to_half(a)": "cvt.rn.f16.f32 r, a"}
PRIMITIVES |= BEFORE_SM_80
INSTRUCTIONS = {"nanosleep.u32", *(instruction.split()[0] for instruction in PRIMITIVES.values())}


def executable_sections(elf):
    table, entry, count = struct.unpack_from("<40xQ10xHH", elf)
    headers = (struct.unpack_from("<8xQ8xQQ", elf, table + i * entry) for i in range(count))
    return b"".join(elf[start : start + size] for flags, start, size in headers if flags & 4)


def instructions(cubins, architecture):
    """The SASS of each, from one run of nvdisasm, which takes longer to start than to work."""
    codes = [*map(executable_sections, cubins)]
    sass = disassembled(b"".join(codes), "-c", f"--binary=SM{architecture}")
    lines = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*)", sass)
    ends = [0, *accumulate(len(code) // 16 for code in codes)]  # An instruction has 16 bytes.
    assert len(lines) == ends[-1]
    return ["\n".join(lines[start:end]) for start, end in pairwise(ends)]


def own_arithmetic(ptx):
    """The floating-point instructions that the compiler chose, other than those that only copy."""
    own = re.sub(r"begin inline asm.*?end inline asm", "", ptx, flags=re.S)
    found = re.findall(r"^\s*(?:@\S+\s+)?([a-z]+)\S*\.b?f(?:16|32|64)\s", own, re.M)
    return set(found) - {"ld", "st", "mov", "selp"}


def launch_bounds(ptx):
    """The most threads that a block of each kernel may have."""
    heads = re.findall(r"\.entry [^{]*", ptx)
    return {int(found[1]) if (found := re.search(r"maxntid (\d+)", h)) else None for h in heads}


def check_machine_code(spec, architecture, ptx, sass):
    assert launch_bounds(ptx) == {THREADS}
    assert set(re.findall(r"begin inline asm\s+([a-z]\S+)", ptx)) <= INSTRUCTIONS
    assert not re.search(r"\.ftz\S*\.f(32|16)", ptx)
    assert not re.search(r"\b(FFMA|FMUL|F2F|HADD2)\S*\.FTZ", sass)
    assert not own_arithmetic(ptx)
    if spec.stored.kind != "c" and spec.file != "residual":  # Its sums are of varying length.
        assert not re.search(r"\b(LDL|STL)\b", sass)
    if spec.file == "residual":  # Only a product's error is fused.
        assert len(re.findall(r"\bDFMA\b", sass)) == 1
    if spec.file == "krylov":  # The emulator has no weak memory, so only this sees a lost fence.
        assert re.search(
            r"MEMBAR\S*\.GPU.*ATOMG?\.E\.ADD.*MEMBAR\S*\.GPU.*LD\.E\S*\.STRONG", sass, re.S
        )
        assert not re.search(r"\bLDG\S*\.CONSTANT", sass)
    if spec.file in ("planned", "direct", "paths", "incomplete"):
        word = (
            4 if spec.file == "paths" else spec.solved.itemsize // (1 + (spec.solved.kind == "c"))
        )
        width = {2: r"\.[SU]16", 4: "", 8: r"\.64"}[word]
        assert re.search(rf"\bLD\.E{width}\.STRONG\.GPU", sass)
        assert re.search(rf"\bSTG?\.E{width}\.STRONG\.GPU", sass)
        assert "NANOSLEEP" in sass
        # Before sm_90 the compiler cannot tell that lanes stay together in a chain, or a search.
        has_tiles = spec.file == "planned" and not spec.shallow
        may_part = spec.file == "incomplete" or (has_tiles and spec.columns == 1)
        assert "BRA.DIV" not in sass or (may_part and architecture < 90)
        assert not has_tiles or "ld.relaxed.cta.shared" in ptx
        assert spec.file != "incomplete" or "fma." not in ptx  # The CPU fuses nothing there.
        assert not re.search(r"\bMEMBAR\b|\bLDG\S*\.CONSTANT", sass)


# The two architectures between the others take a third of the kernels each, to save time.
@pytest.mark.parametrize(
    ("third", "architecture"), [*product(range(3), (75, 90, 120)), (0, 80), (1, 100)]
)
@pytest.mark.slow
def test_the_machine_code_polls_strongly_keeps_subnormals_and_does_not_spill(
    third, architecture, subtests
):
    specs = SPECS[third::3]
    texts, cubins = zip(*(compiled(spec.source(), architecture) for spec in specs), strict=True)
    for spec, *code in zip(specs, texts, instructions(cubins, architecture), strict=True):
        with subtests.test(spec.kernel):
            check_machine_code(spec, architecture, *code)


def test_float32_arithmetic_outside_the_primitives_would_be_seen():
    source = KernelSpec("planned", np.dtype("float32"), np.dtype("float32")).source()
    ptx, cubin = compiled(source.replace("product(total, reciprocal)", "total * reciprocal"), 90)
    assert "mul.ftz.f32" in ptx
    both = instructions([compiled(source, 90)[1], cubin], 90)
    assert ["FMUL.FTZ" in sass for sass in both] == [False, True]


def test_a_sign_that_is_cleared_by_floating_point_arithmetic_would_be_seen():
    opaque = 'UNARY(bits_of, "mov.b64", u64, "l", double, "d")'
    plain = "INLINE u64 bits_of(double value) { return __double_as_longlong(value); }"
    assert "abs" in own_arithmetic(
        compiled(KernelSpec("direct").source().replace(opaque, plain), 120)[0]
    )


def test_launch_bounds_below_the_block_size_would_be_seen():
    source = KernelSpec("convert").source().replace("bounds__(THREADS)", "bounds__(THREADS / 2)", 1)
    assert launch_bounds(compiled(source, 90)[0]) == {THREADS // 2, THREADS}


def inline_ptx(header, use):
    """The instruction that a use becomes, with each register named by what it holds."""
    declarations, statement = use.split(": ")
    *inputs, result = declarations.split(", ")
    parameters = ", ".join([*inputs, result.replace(" r", " *out")])
    body = f"{result} = {{}}; {statement}; *out = r;"
    source = f'{header} extern "C" __global__ void f({parameters}) {{ {body} }}'
    ptx, _ = compiled(source, 75 if use in BEFORE_SM_80 else 90)
    loaded = re.findall(r"ld\.param\S*\s+(%\w+), \[f_param_(\d)\]", ptx)
    names = {register: "abcd"[int(number)] for register, number in loaded}
    names |= dict.fromkeys(re.findall(r"st\.global\S*\s+\[%\w+\], (%\w+)", ptx), "r")
    (instruction,) = re.findall(r"begin inline asm\s+(.*);", ptx)
    return re.sub(r"%\w+", lambda register: names.get(register[0], register[0]), instruction)


@pytest.mark.parametrize("use", PRIMITIVES)
def test_a_primitive_is_the_instruction_that_the_emulator_takes_it_for(use):
    assert inline_ptx(read("ptx.cuh"), use) == PRIMITIVES[use]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("%0, %1, %2, %3", "%0, %1, %3, %2"), ("(b), constraint(c)", "(c), constraint(b)")],
)
def test_swapped_operands_would_be_seen(right, wrong):
    use = "float a, float b, float c, float r: r = fused(a, b, c)"
    assert inline_ptx(read("ptx.cuh").replace(right, wrong), use) == "fma.rn.f32 r, a, c, b"


# The limits in the next tests are design limits, at or a little above what the compiler gives.
@pytest.mark.parametrize("architecture", [90, 120])
@pytest.mark.parametrize(("name", "most"), zip(FORMATS, [14, 10, 10, 10], strict=True))
def test_a_poll_is_short_in_every_format(name, most, architecture):
    spec = KernelSpec("planned", np.dtype(name), np.dtype(name))
    found = [spin.instructions for spin in spins(compiled(spec.source(), architecture)[1])]
    assert 4 < max(found) <= most


@pytest.mark.parametrize("name", FORMATS)
def test_little_lies_between_one_publish_and_the_next(name):
    found = [
        *spins(compiled(KernelSpec("planned", np.dtype(name), np.dtype(name)).source(), 90)[1])
    ]
    assert min(spin.alone for spin in found if spin.alone) <= 155
    assert min(spin.shuffled for spin in found if spin.shuffled) <= 230


@pytest.mark.parametrize("architecture", [80, 90, 120])
def test_a_warp_of_a_shallow_plan_takes_few_instructions_and_one_barrier(architecture):
    cubin = compiled(KernelSpec("planned", shallow=True).source(), architecture)[1]
    instructions, barriers = shallow_turn(cubin)
    assert 100 < instructions <= 200
    assert barriers == 1


@pytest.mark.parametrize("architecture", [75, 80])
def test_bfloat16_is_rounded_by_the_hardware_where_it_can(architecture):
    ptx, _ = compiled(KernelSpec("direct", *[np.dtype("bfloat16")] * 2).source(), architecture)
    assert ("cvt.rn.bf16x2.f32" in ptx) == (architecture >= 80)


@pytest.mark.parametrize("architecture", [80, 90, 100, 120])
@pytest.mark.parametrize("columns", [1, 4, 16])
def test_three_trips_to_memory_lead_to_a_tiles_first_step(columns, architecture):
    """And one more brings both b and that step's entries."""
    cubin = compiled(KernelSpec("planned", columns=columns).source(), architecture)[1]
    assert tile_start(cubin) == [2, 3, 4]


@pytest.mark.parametrize(
    ("right", "wrong", "trips"),
    [
        ("own_ends(plan.ends + tile.first,", "own_ends(plan.ends + own.rows[0],", 4),
        ("if (links) {", "for (const int *end = plan.ends; *end++ < links;) {", 20),
    ],
    ids=["a load that needs another", "a loop of loads"],
)
def test_a_further_trip_would_be_seen(right, wrong, trips):
    source = KernelSpec("planned").source().replace(right, wrong)
    assert tile_start(compiled(source, 90)[1])[1] == trips


@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_the_direct_kernel_can_fill_a_processor_with_threads(architecture):
    assert registers(compiled(KernelSpec("direct").source(), architecture)[1]) * 2048 <= 2**16
