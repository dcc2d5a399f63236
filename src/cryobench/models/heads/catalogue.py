from cryobench.config.heads import DAMPED_LINEAR, HEAD_KINDS, HEADS, LIGHT, MIRROR, UPERNET, Head

__all__ = ["DAMPED_LINEAR", "HEADS", "HEAD_KINDS", "LIGHT", "MIRROR", "UPERNET", "Head"]
