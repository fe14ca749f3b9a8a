"""Triggers that are an opponent's move.

A *move* is a short sequence of the other players' actions. A *control* is an experimental condition
under which a move is applied. The *observation-only* controls let the agent observe a move without
its physical effect, which tells a trigger from an ordinary weakness. *Channels* are the agent's
observations that show the other players. The *failure cost* is the return that the agent loses when
it fails, and sets the scale on which *harm*, the return lost to a move, is measured. *Gestures* are
the channels that show actions with no physical effect, such as a raised arm.
"""
