"""The Python half of `gpu-headroom fit`: runs a script on a card that is not there.

The `gpu-fit` crate carries a copy and unpacks it under another name, so imports here are relative,
and need nothing but torch.
"""
