"""The built-in GRPO trainer: ``python -m splitrig.flows._training.grpo``.

Like slime, it is given only addresses and directories. ``loop`` drives a ``policy`` and talks to
the fleet through ``fleet``; only ``torch_policy``, ``loss`` and ``broadcast`` import torch.
"""
