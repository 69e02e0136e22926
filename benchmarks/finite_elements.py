"""Finite-element matrices from scikit-fem, numbered as its refined meshes number them."""

from functools import partial

import cases
import numpy as np
import scipy.sparse as sp
import skfem as fem
from scipy.sparse.linalg import spsolve
from skfem.helpers import curl, dd, ddot, dot, grad, mul
from skfem.models.elasticity import lame_parameters, linear_elasticity
from skfem.models.general import divergence
from skfem.models.poisson import vector_laplace


def _condensed(matrix, fixed, symmetric=True):
    """Without the fixed unknowns. Assembly leaves a symmetric form's matrix only nearly so."""
    matrix = fem.condense(sp.csr_matrix(matrix), D=fixed, expand=False)
    return cases.tidy((matrix + matrix.T) / 2 if symmetric else matrix)


def convection_diffusion(refinements):
    """A vortex with a diffusivity of 0.001, by linear elements without stabilisation."""

    @fem.BilinearForm
    def form(u, v, w):
        x, y = 2 * w.x - 1
        wind = np.array([2 * y * (1 - x**2), -2 * x * (1 - y**2)])
        return 1e-3 * dot(grad(u), grad(v)) + dot(wind, grad(u)) * v

    basis = fem.Basis(fem.MeshTri().refined(refinements), fem.ElementTriP1())
    return _condensed(form.assemble(basis), basis.get_dofs(), symmetric=False)


def stokes(refinements):
    """A closed cavity by Taylor-Hood elements, with one pressure fixed. Their block is zero."""
    velocity = fem.Basis(fem.MeshTri().refined(refinements), fem.ElementVector(fem.ElementTriP2()))
    B = divergence.assemble(velocity, velocity.with_element(fem.ElementTriP1()))
    matrix = sp.block_array([[vector_laplace.assemble(velocity), -B.T], [-B, None]])
    return _condensed(matrix, np.r_[velocity.get_dofs().flatten(), velocity.N])


def high_contrast(refinements):
    """Diffusion whose coefficient is 1 or 10^6, at random on 32 x 32 squares."""
    coefficients = np.random.default_rng(0).choice([1, 1e6], (32, 32))

    @fem.BilinearForm
    def form(u, v, w):
        return coefficients[tuple((32 * w.x).astype(int))] * dot(grad(u), grad(v))

    basis = fem.Basis(fem.MeshTri().refined(refinements), fem.ElementTriP1())
    return _condensed(form.assemble(basis), basis.get_dofs())


def elasticity(cells):
    """A cube of quadratic tetrahedra that is clamped on one face."""
    mesh = fem.MeshTet.init_tensor(*[np.linspace(0, 1, cells + 1)] * 3)
    basis = fem.Basis(mesh, fem.ElementVector(fem.ElementTetP2()))
    matrix = linear_elasticity(*lame_parameters(1e3, 0.3)).assemble(basis)
    return _condensed(matrix, basis.get_dofs(lambda x: x[0] == 0))


def curl_curl(cells):
    """Eddy currents in a cube with conducting walls, by Nedelec's edge elements."""
    mesh = fem.MeshTet.init_tensor(*[np.linspace(0, 1, cells + 1)] * 3)
    basis = fem.Basis(mesh, fem.ElementTetN0())
    form = fem.BilinearForm(lambda u, v, _: dot(curl(u), curl(v)) + dot(u, v))
    return _condensed(form.assemble(basis), basis.get_dofs())


def plate(refinements):
    """A clamped square, by Morley's elements."""
    basis = fem.Basis(fem.MeshTri().refined(refinements), fem.ElementTriMorley())
    form = fem.BilinearForm(lambda u, v, _: ddot(dd(u), dd(v)))
    return _condensed(form.assemble(basis), basis.get_dofs())


def cavity(cells, reynolds=200, steps=7):
    """The (A, b) of Newton's steps for a lid-driven flow, by Taylor-Hood elements.

    It starts at rest, so the first matrix is Stokes's, and lacks entries that the others have.
    """
    mesh = fem.MeshTri.init_tensor(*[np.linspace(0, 1, cells + 1)] * 2)
    velocity = fem.Basis(mesh, fem.ElementVector(fem.ElementTriP2()), intorder=4)
    B = divergence.assemble(velocity, velocity.with_element(fem.ElementTriP1()))
    viscous = vector_laplace.assemble(velocity) / reynolds
    form = fem.BilinearForm(lambda u, v, w: dot(mul(grad(u), w.old) + mul(grad(w.old), u), v))
    fixed = np.r_[velocity.get_dofs().flatten(), velocity.N]
    state, convection, found = np.zeros(velocity.N + B.shape[0]), 0 * viscous, []
    state[velocity.get_dofs(lambda x: x[1] == 1).all("u^1")] = 1
    for _ in range(steps):
        jacobian, own = (
            sp.block_array([[viscous + share * convection, -B.T], [-B, None]]) for share in (1, 0.5)
        )
        free = np.delete(np.arange(len(state)), fixed)
        found.append((A := _condensed(jacobian, fixed, symmetric=False), b := -(own @ state)[free]))
        state[free] += spsolve(A, b)
        convection = form.assemble(velocity, old=velocity.interpolate(state[: velocity.N]))
    return found


def problems(toy=False):
    """Name -> builder."""
    return {
        "convection-diffusion": partial(convection_diffusion, 3 if toy else 7),
        "Stokes": partial(stokes, 2 if toy else 5),
        "contrast 1e6": partial(high_contrast, 3 if toy else 8),
        "P2 elasticity": partial(elasticity, 1 if toy else 10),
        "curl-curl": partial(curl_curl, 3 if toy else 18),
        "plate": partial(plate, 3 if toy else 7),
    }
