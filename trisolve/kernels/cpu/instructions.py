"""The instructions of a Krylov method, which ``krylov.py`` and ``krylov.cu`` carry out.

A machine has numbered vectors v, of A's dtype, and numbered scalars s in double precision. An
instruction is six int32: its operation, and the ``target``, ``a``, ``b``, ``c`` and ``count`` that
the comments below name. ``_backends/program.py`` writes them.

A pass is what one sweep over the rows can do: updates of vectors, then dot products, and once
those are summed, work on scalars. M may be applied just before it.
"""

OPERATION, TARGET, A, B, C, COUNT = range(6)
ABSENT = -1  # In place of a vector or a scalar.

# Updates.
MULTIPLY = 0  # v[target] = A v[a]. It comes first in its pass, which does not change v[a].
TIMES = 1  # v[target] = v[a] v[b], entry by entry.
ADD = 2  # v[target] = v[a] + sum_k s[c + k] v[b + k], for k below count. An absent v[a] is zero.
SUBTRACT = 3  # The same, with minus.

DOT = 4  # s[target] = v[a]^H v[b]; with real weights, (v[c] v[a])^H (v[c] v[b]).

# Scalars. Any k runs below count.
UNIT = 5  # s[target] = 1
RATIO = 6  # s[target + k] = s[a + k] / s[b + k], or 0 if that is.
PRODUCT = 7  # s[target] = s[a] s[b]
NEGATIVE = 8  # s[target] = -s[a]
ROOT = 9  # s[target] = the square root of the real part of s[a]
INNER = 10  # s[target] = sum_k conj(s[a + k]) s[b + k]
SUM = 11  # s[target + k] = s[a + k] + s[b + k]. An absent term is zero.
REQUIRE = 12  # Halt as BROKEN, unless the real part of s[a] is positive and finite.
REPORT = 13  # End a step whose residual is s[a]. Halt, unless that is above the goal and in range.

# The scalars that the machine itself writes: its state; the steps that this run has taken; and
# their residuals. The first two hold an int64 in the bits of their real part.
HALTED, STEPS, HISTORY = range(3)
MOST_STEPS = 128  # In one run.
RUNNING, REPORTED, BROKEN = range(3)
CEILING = 10**12  # A residual that has grown so many times has left x no useful digit.

# A pass is six int32 too: the vectors that M reads and writes, or ABSENT; and where its updates,
# dot products and work on scalars begin and end among the instructions.
M_SOURCE, M_TARGET, UPDATES, DOTS, SCALARS, END = range(6)
