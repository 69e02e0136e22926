"""Write api.md from the docstrings: ``python docs/make_api.py``. It needs PyTorch and JAX."""

import inspect
import re
from operator import attrgetter
from pathlib import Path

import trisolve

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """# API

`docs/make_api.py` writes this page from the docstrings. The examples assume `np`, `scipy` and
`trisolve`. [Interface](interface.md) has what all names share: options, input, promises and errors.
"""
GROUPS = {
    "Solves": "spsolve_triangular TriangularSolver Pattern",
    "Systems": "linsolve LinearSolver ConvergenceError",
    "Preconditioners": "preconditioner ic ilu ic0 ilu0 ssor Preconditioner",
    "Factors": "from_factors from_superlu",
    "Precision": "refine Refinement backward_error sentinel is_nan_exact",
    "PyTorch": "torch.linsolve torch.solve torch.matmul torch.diagonal torch.apply",
    "JAX": "jax.linsolve jax.solve jax.matmul jax.diagonal jax.apply",
}
MADE_BY_THE_LIBRARY = "Preconditioner", "Refinement", "ConvergenceError"


def signature(name, item):
    """Without annotations: the docstring gives the types in words."""
    if isinstance(item, property) or name in MADE_BY_THE_LIBRARY:
        return name
    found = (p for p in inspect.signature(item).parameters.values() if p.name != "self")
    return f"{name}{inspect.Signature([p.replace(annotation=p.empty) for p in found])}"


def listed(text):
    """Numpydoc's entries, each a line and perhaps an indented description, as a list."""
    for head, description in re.findall(r"^(\S.*)((?:\n +.*)*)", text, re.M):
        names, _, kind = head.partition(" : ")
        label = f"- `{names}` ({kind})" if kind else f"- `{names}`"
        yield f"{label}: {' '.join(description.split())}" if description else label


def markdown(docstring):
    summary, *sections = re.split(r"\n\n(\w[\w ]*)\n-{3,}\n", docstring)
    yield summary.replace("``", "`")
    for title, text in zip(sections[::2], sections[1::2], strict=True):
        if title == "Examples":
            yield f"```pycon\n{text}\n```"
        else:
            yield f"**{title}**\n\n" + "\n".join(listed(text.replace("``", "`")))


def members(cls):
    """The methods and properties that trisolve documents, but not those that are SciPy's."""
    for name, item in inspect.getmembers(cls):
        own = item.fget if isinstance(item, property) else item
        is_ours = inspect.isfunction(own) and own.__module__.startswith("trisolve") and own.__doc__
        if is_ours and not name.startswith("_") and name != "rdot":  # SciPy has it from 1.18.
            yield name, item


def entries(names, described):
    """``described`` has the title under which each member has already been described."""
    for name in names:
        item = attrgetter(name)(trisolve)
        yield f"### {name}\n\n`{signature(name, item)}`"
        yield from markdown(inspect.getdoc(item))
        for own, member in members(item) if inspect.isclass(item) else ():
            title = f"{name}.{own}"
            yield f"#### {title}\n\n`{signature(own, member)}`"
            if (first := described.setdefault(member, title)) == title:
                yield from markdown(inspect.getdoc(member))
            else:
                yield f"As {link(first)}."


def link(title):
    return f"[`{title}`](#{title.replace('.', '').lower()})"


def page():
    groups = {title: names.split() for title, names in GROUPS.items()}
    parts, described = [INTRODUCTION.strip()], {}
    index = (f"- [{t}](#{t.lower()}): `{'`, `'.join(names)}`" for t, names in groups.items())
    parts.append("\n".join(index))
    for title, names in groups.items():
        parts += [f"## {title}", *entries(names, described)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
