"""Judge what a job's own optimizer does to the weights, also after a resume.

The optimizer gets drawn gradients, which are the same on every layout. So its faults show apart
from those of the gradients, and no rounding in a real gradient is blown up by Adam or Muon.
"""
