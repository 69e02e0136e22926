"""The maps that ``with_values`` keeps, for matrices that list their entries as the last one did."""

from typing import NamedTuple

import numpy as np

from .._backends.base import Backend
from .._factor.factor_map import FactorMap, Solves
from .._factor.symbolic import Structure
from .._factor.validation import source_of
from .._solve.analysis import PATTERN_ORDER
from .._solve.input_map import InputMap, Listing
from .._solve.reading import Source


class KnownListing(NamedTuple):
    input_map: InputMap  # From the listing to its own sorted pattern.
    pattern: Source  # Its values are left out.
    factor_map: FactorMap  # From there to the factors.

    @classmethod
    def of(
        cls, listing: Listing, structure: Structure, solves: Solves, backend: Backend
    ) -> "KnownListing":
        """Validate a listing, and make its maps for the back end that factorises."""
        source = source_of(listing.matrix, structure.recipe, backend)
        pattern = source._replace(data=np.empty(0, source.data.dtype))
        # The index arrays may be the user's. On a GPU, ``kept`` copies them.
        pattern = pattern.moved(np.array) if backend.name == "cpu" else pattern.fetched_by(backend)
        factor_map = FactorMap.of(pattern, structure, backend, solves, is_first=False)
        pattern, factor_map = backend.kept((pattern, factor_map))
        return cls(InputMap.of(listing, pattern, is_same=source.is_as_listed), pattern, factor_map)

    def source(self, listing: Listing) -> Source:
        """A matrix with this listing as sorted CSR, where it will be factorised."""
        data, backend = listing.values(), self.factor_map.backend
        if entries := self.input_map.map_to(listing.ops, PATTERN_ORDER):
            data = listing.ops.gather(data, entries, data.dtype)
        data = backend.packed(backend.fetched(data), data.dtype)
        return self.pattern._replace(data=data, dtype=listing.dtype)
