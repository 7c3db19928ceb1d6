"""The clip cache: loaded videos and frame lists, kept on disk for any process to use again.

An entry is the finished result of one load: its resized 8-bit frames, its metadata and its repairs.
The key is a hash of everything that decides that result: the source's identity, the request, the
options, our own code and the decoders' versions. So a hit equals a fresh load, no entry ever needs
to be invalidated, and one that is out of date is simply never asked for again.

Many processes share the folder, and any of them may be killed. An entry is therefore written under
another name and then renamed, and a checksum catches a torn one. While one process makes an entry,
the others that want it wait on a file lock, which ends with its holder.

The cache is only a short cut. Any trouble with it costs a miss and one warning, and never a record.
``lookup`` has the keys and the flow, ``entry`` the file format, and ``folder`` the locks and the
making of room.
"""
