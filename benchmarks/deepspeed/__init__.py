"""Each release of DeepSpeed against each setting: is the step right, unpatched and patched?"""
