"""Tensor memory: arena planning, tensor handles, and the manager of working memory."""
