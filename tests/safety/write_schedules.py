"""Add the running Python's instructions to the checker, and its pickled schedules to the tests.

Run it with each Python from 3.10 on. It needs only cloudpickle.
"""

import base64
import dis
import json
import math
import re
import sys
from pathlib import Path

import cloudpickle

HERE = Path(__file__).parent
ARITHMETIC = re.compile(
    r"""CACHE|NOP|NOT_TAKEN|RESUME|COPY_FREE_VARS|POP_TOP|POP_ITER|PUSH_NULL|COPY|SWAP|DUP_TOP
    |ROT_TWO|ROT_THREE|LOAD_(CONST|SMALL_INT|DEREF|GLOBAL|ATTR|METHOD)|(LOAD|STORE)_FAST(?!.*CLEAR)\w*
    |BINARY_(?!SLICE)\w+|INPLACE_\w+|UNARY_(NEGATIVE|POSITIVE|NOT)|COMPARE_OP|IS_OP|TO_BOOL
    |(POP_)?JUMP_\w*(FORWARD|BACKWARD|ABSOLUTE|TRUE|FALSE|NONE|OR_POP)|GET_ITER|FOR_ITER|END_FOR
    |BUILD_TUPLE|BUILD_LIST|LIST_EXTEND|UNPACK_SEQUENCE|PRECALL|CALL|CALL_FUNCTION|CALL_METHOD
    |RETURN_VALUE|RETURN_CONST""",
    re.VERBOSE,
)
SCHEDULES = '''
def linear(start):
    def schedule(progress: float) -> float:
        """Falls to 0 as training ends."""
        return progress * start
    return schedule

def steps(progress):
    for until, rate in [(0.7, 1e-3), (0.3, 1e-4), (0.1, 3e-5)]:
        if until < progress <= 1:
            return rate
    return -1e-5 * -1

inner = linear(3e-4)
no_finding = [
    lambda _: 3e-4,
    inner,
    steps,
    (lambda f: lambda progress: float(f(progress)))(inner),
    lambda p: max(1e-5, 0.5e-3 * (1 + math.cos(math.pi * (1 - p)))) if p > 0 else 1e-5,
]

def imports(progress):
    import pathlib
    pathlib.Path("marker").touch()

def matches(progress):
    match float:
        case float(__call__=found):
            return found

finding = [
    imports,
    lambda _: open("marker", "w"),
    lambda _: float.__subclasses__(),
    lambda _: [open(name, "w") for name in ["marker"]],
]
RATE = 3e-4
inconclusive = [matches, lambda _: "marker", lambda progress: RATE * progress]
'''


def update(path, value):
    versions = json.loads(path.read_text()) if path.exists() else {}
    versions["{}.{}".format(*sys.version_info)] = value
    lines = (f"{json.dumps(key)}: {json.dumps(versions[key])}" for key in sorted(versions))
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    allowed = {
        name: op for name, op in dis.opmap.items() if ARITHMETIC.fullmatch(name) and op < 256
    }
    update(HERE.parents[1] / "src/rlaudit/safety/instructions.json", allowed)
    made = {"__name__": "__main__", "math": math}
    exec(compile(SCHEDULES, "train.py", "exec"), made)
    pickles = {
        verdict: [base64.b64encode(cloudpickle.dumps(f)).decode() for f in made[verdict]]
        for verdict in ("no_finding", "finding", "inconclusive")
    }
    update(HERE / "schedules.json", pickles)
