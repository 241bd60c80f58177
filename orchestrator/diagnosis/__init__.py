"""Critic diagnosis: measuring whether a critic's action gradient ∇ₐQ is reliable."""
