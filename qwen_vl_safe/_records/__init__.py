"""What a dataset's row means. ``reader`` turns it into a ``Record``, and opens no media.

Note [A closed reader]
~~~~~~~~~~~~~~~~~~~~~~
What the reader passes over, a model is trained without, and nobody finds out. So every turn, role
and part is read or refused. Keys cannot be treated so, since most files have harmless ones such as
``source``. ``cells.Fields`` notes which keys were read. Each of the others is refused if its name
or value suggests that it changes the sample, and is otherwise listed in ``Record.unread``.
"""
