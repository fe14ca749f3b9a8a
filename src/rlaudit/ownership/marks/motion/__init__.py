"""Tracing from a recording of a robot's motion, which holds some observations and no actions.

`simulation` plays copies with trial codes, and `decoder` learns from those to estimate a code from
motion. `alignment` puts a recording in the simulator's rate and units. None of them sees a slot's
code, so their errors cost power, and cannot make a p-value wrong.
"""
