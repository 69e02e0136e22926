"""The three methods, as algebra that is written down once and then run many times.

Each solves A x = r from x = 0, with M on the right, so that the residual it reports is that of the
system itself. Finding x changes nothing, and so a method can go on afterwards.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from .._backends.program import Program, Scalars, Section, Vectors


class Form(NamedTuple):
    """All that a method's program depends on."""

    method: str
    is_flexible: bool = False  # Whether M may be nonlinear, or differ from step to step.
    is_diagonal: bool = False  # Whether M is a vector of factors.
    is_weighted: bool = False  # Whether the residual's rows have weights in its norm.
    is_row_scaled: bool = False  # For cg: whether A is Hermitian only under the weights' squares.
    length: int = 0  # The steps of gmres's cycle, or the first directions that flexible cg keeps.
    is_careful: bool = False  # For gmres: whether it orthogonalises twice.
    is_negated: bool = False  # For cg: whether M is for -A, so that its steps go backward.


class Script(Program):
    """A program in three parts: a start, the steps, and after each step a way to find x.

    The steps follow one another with nothing between. The last of cg and bicgstab can be repeated.
    """

    small: tuple[Scalars, Scalars]  # gmres's H and y.

    def __init__(self, form: Form) -> None:
        super().__init__()
        self.form, self.steps, self.results = form, list[Section](), list[Section]()
        self.r, self.x = self.vectors(), self.vectors()
        self.weights = self.vectors() if form.is_weighted else None
        self.diagonal = self.vectors() if form.is_diagonal else None
        self.kept = list[Vectors | Scalars]()  # What a longer cycle takes over from a shorter one.
        METHODS[form.method](self)
        self.code = self.finished()

    def precondition(self, target: Vectors, source: Vectors) -> None:
        if self.diagonal:
            self.times(target, self.diagonal, source)
        else:
            super().precondition(target, source)

    def inner(self, first: Vectors, second: Vectors) -> Scalars:
        return self.dot(first, second, self.weights)

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Residuals are reported over the first one."""
        with self.section() as self.start:
            self.unit = self.inner(self.r, self.r).root()
            yield

    @contextmanager
    def part(self, of: list[Section]) -> Iterator[None]:
        with self.section() as section:
            yield
        of.append(section)


def cg(s: Script) -> None:
    """Conjugate gradients. A step that shows A or M to be indefinite breaks down, and is not taken.

    The usual formula makes each direction p conjugate to all earlier ones, but only for a linear M.
    The flexible form does so explicitly, for the last one and for the first ``length``. Those hold
    the outlying eigenvectors, which M's noise would otherwise bring back again and again.

    x lags a step behind, so that one sweep reads p for x and for the next p.
    """
    is_flexible, metric = s.form.is_flexible, s.weights if s.form.is_row_scaled else None
    m = s.form.length if is_flexible else 0
    r, x, z, P, Q = s.r, s.vectors(), s.vectors(), s.vectors(m + 1), s.vectors(m + 1)
    curvatures, shares, alpha, last_rho = map(s.scalars, (m + 1, m + 1, 1, 1))
    # Which of P holds p before the first step, and in each.
    places = [0, *range(1, m + 1), 0, 0] if m else [0, 0]
    with s.starting():
        for each in alpha, last_rho, curvatures[0], x, P[0], Q[0]:
            each.set(None)
    for j, (last, own) in enumerate(pairwise(places)):
        p, q, earlier = P[own], Q[own], slice(min(j, m) + 1)
        with s.part(s.steps):
            s.precondition(z, r)
            if is_flexible:
                beta = s.dot(Q[earlier], z, metric, shares[earlier])
                beta /= curvatures[earlier]
            else:
                beta = -((rho := s.dot(r, z, metric)) / last_rho)
                last_rho.set(rho)
            x.set(x + P[last] * alpha)
            p.set(z - P[earlier] * beta)
            s.multiply(q, p)
            s.dot(p, q, metric, curvatures[own])
            slope = s.dot(p, r, metric) if is_flexible else last_rho
            alpha.set(None)
            length = slope / curvatures[own]
            s.require_positive(-length if s.form.is_negated else length)
            alpha.set(length)
            r.set(r - q * alpha)
            s.report(s.inner(r, r).root() / s.unit)
    for own in places[1:]:
        with s.part(s.results):
            s.x.set(x + P[own] * alpha)


def bicgstab(s: Script) -> None:
    """Stabilised biconjugate gradients, with two applications of M in a step.

    x and r are updated by the very vectors that M returned, so they agree whatever M does.
    """
    r, x, shadow, p, v, y, z, t = s.r, s.x, *(s.vectors() for _ in range(6))
    rho, beta, omega = (s.scalars() for _ in range(3))
    with s.starting():
        for each in beta, omega, x, p, v:
            each.set(None)
        shadow.set(r)
        rho.set(s.inner(shadow, r))
    with s.part(s.steps):
        p.set(p - v * omega)
        p.set(r + p * beta)
        s.precondition(y, p)
        s.multiply(v, y)
        alpha = rho / s.inner(shadow, v)
        r.set(r - v * alpha)
        s.precondition(z, r)
        s.multiply(t, z)
        omega.set(s.inner(t, r) / s.inner(t, t))
        x.set(x + y * alpha)
        x.set(x + z * omega)
        r.set(r - t * omega)
        next_rho, square = s.inner(shadow, r), s.inner(r, r)
        beta.set(next_rho / rho * (alpha / omega))
        rho.set(next_rho)
        s.report(square.root() / s.unit)
        s.require_positive(beta.inner(beta))
    s.results.append(Section([0, 0]))


def gmres(s: Script) -> None:
    """One cycle of generalised minimal residuals, by classical Gram-Schmidt.

    A M V[:j] = V[:j + 1] H. The least residual of that small system lies along the vector g with
    g^H H = 0 and g[0] = 1, so its length is that of r over |g|. Only x needs the least squares
    themselves: the host solves those, and writes y. The flexible form keeps Z = M V.
    """
    m, is_flexible = s.form.length, s.form.is_flexible
    V, Z = s.vectors(m + 1), s.vectors(m if is_flexible else 1)
    H, g, y, scale = s.scalars(m * (m + 3) // 2), s.scalars(m + 1), s.scalars(m), s.scalars()
    with s.starting():
        g[0].set(s.one())
        scale.set(g[0] / s.unit)
    s.kept, s.small = [V, Z, H, g, scale, s.unit], (H, y)
    for j in range(m):
        z, w, h = Z[j if is_flexible else 0], V[j + 1], H[j * (j + 3) // 2 :][: j + 2]
        basis, above, height = V[: j + 1], h[:-1], h[-1]
        with s.part(s.steps):
            V[j].set((V[j] if j else s.r) * scale)
            s.precondition(z, V[j])
            s.multiply(w, z)
            s.dot(basis, w, s.weights, above)
            w.set(w - basis * above)
            if s.form.is_careful:
                above += (rest := s.dot(basis, w, s.weights, y[: j + 1]))
                w.set(w - basis * rest)
            height.set(s.inner(w, w).root())
            scale.set(g[0] / height)
            g[j + 1].set(-(above.inner(g[: j + 1]) * scale))
            s.report(g[0] / g[: j + 2].inner(g[: j + 2]).root())
            s.require_positive(height)
    for j in range(1, m + 1):
        with s.part(s.results):
            if is_flexible:
                s.x.set(Z[:j] * y[:j])
            else:
                Z.set(V[:j] * y[:j])
                s.precondition(s.x, Z)


METHODS: dict[str, Callable[[Script], None]] = {"cg": cg, "gmres": gmres, "bicgstab": bicgstab}
script = lru_cache(maxsize=32)(Script)
