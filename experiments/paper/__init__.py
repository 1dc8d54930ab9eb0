"""The AUPD paper's experiment and theory, and one other published study."""
