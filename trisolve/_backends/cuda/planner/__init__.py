"""The analysis for the GPU. It runs on the host and looks only at the pattern.

``graph`` finds stages and chains, ``tilings`` groups them into cells, ``steps`` cuts those into
steps and tiles, and ``cost`` predicts their time. ``choose`` keeps the best, and ``encode`` writes
it out as ``layout`` describes.
"""
