"""Watermarking each licensee's copy of a policy, and tracing a leak to its licensee.

The method is additive spread-spectrum watermarking (Cox et al., 1997). These terms recur:

- A *watermark code* is a secret vector of independent normal numbers. The *behaviour code* shifts
  the policy's actions slightly, and the *weight code* is faint noise in its hidden layers.
- A *slot* is a number that a licensee is given. Each slot has a few candidate codes, its *draws*,
  so that a code which harms the policy can be replaced.
- The *key* holds the secret from which all codes are derived. Its hash, the *commitment*, is
  published, and its *ledger* records who received which slot.
- A *beacon* is a public random value, unknown at the time of the commitment, that the codes may
  also depend on.
- The *owner* is the unmarked policy, and the *suspect* is the policy or log that is traced.
- A *trial code* is a random code that belongs to no slot.

`marking.py` and `tracing.py` are the entry points, and `verdict.py` states the statistical test.
"""
