"""Write fingerprints of a live job's gradients, for `diff` to compare.

`recorder` follows the job's updates. `fingerprint` reduces each parameter to some dozens of
numbers, `forward` does the same for the samples, and `file` stores them. `session` and `recorder`
import no torch.
"""
