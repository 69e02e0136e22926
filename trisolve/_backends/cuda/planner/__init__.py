"""The analysis for the GPU. It looks only at the pattern, and works where that lies.

``graph`` and ``chains`` find stages, and ``tilings`` groups them into cells, whose rows are sorted
into runs. Only the small table of runs comes to the host, where ``steps`` cuts it into steps and
tiles, and ``cost`` predicts their time. ``choose`` keeps the best, which is written out as
``layout`` describes. A shallow plan needs only the stages.

All that decides is written once, and runs on the host. What visits every row or entry is one of a
graph's ``Passes``. ``host``, ``runs`` and ``encode`` have them in NumPy, and ``../passes.py`` in
kernels.
"""
