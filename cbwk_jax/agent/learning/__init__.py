"""An agent's policy: compiling it, and what it is taught."""
