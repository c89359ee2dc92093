"""Row programs: the IR, its meaning and its derivatives, and how a region of the graph becomes one."""
