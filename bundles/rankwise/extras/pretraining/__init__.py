"""Self-supervised pre-training. Only `pretrain.json` and the bundle `swin_unetr_pretrain` import this."""
