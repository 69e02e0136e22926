"""How the direct kernel shares a block's threads among rows and columns."""

from typing import NamedTuple

from .planner.layout import BATCH, BLOCK_COLUMNS, THREADS, WARP

MOST_LANE_ENTRIES = 16  # A lane follows its entries one at a time, so long rows get more lanes.


class Team(NamedTuple):
    """The threads of one row: 2^log_lanes lanes for each of 2^log_columns columns."""

    log_columns: int
    log_lanes: int

    @classmethod
    def of(cls, n: int, entries: int, k: int, resident_blocks: int) -> "Team":
        """The team for n rows and k columns, on a GPU that holds so many blocks at once.

        Only resident rows can run side by side. So an average row gets a lane for each batch of
        its entries only as long as all rows are resident even then.
        """
        log_columns = (min(k, BLOCK_COLUMNS) - 1).bit_length()
        others = max(entries // n - 1, 0)
        fewest, most = ((others // each).bit_length() for each in (MOST_LANE_ENTRIES, BATCH))
        room = (resident_blocks * THREADS // (n * k)).bit_length() - 1
        widest = (WARP >> log_columns).bit_length() - 1
        return cls(log_columns, min(max(fewest, min(most, room)), widest))

    @property
    def tile_rows(self) -> int:
        return THREADS >> self.log_columns + self.log_lanes
