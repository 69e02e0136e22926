"""The analysis for the GPU. It looks only at the pattern, and works where that lies.

``graph`` finds stages and chains, ``tilings`` groups them into cells, and ``runs`` sorts the rows.
All that is array operations, in CuPy or in NumPy. Only the small table of runs comes to the host,
where ``steps`` cuts it into steps and tiles, and ``cost`` predicts their time. ``choose`` keeps the
best, and ``encode`` writes it out as ``layout`` describes. A shallow plan needs only the stages.
"""
