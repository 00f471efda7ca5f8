"""Where tensors live: arena plans, tensor handles, and the manager of working memory."""
