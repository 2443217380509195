"""The real controller, router, supervisor and bridge, on a simulated Ray, network, disk and clock.

`scenario.run(seed)` plays one schedule, and the same seed always plays the same one. To play many, or to see the log of
one, run `python tests/simulation/play.py --help`.
"""
