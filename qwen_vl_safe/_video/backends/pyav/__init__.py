"""The main backend: lists packets without decoding, then decodes only what the sample needs.

    scan       packets -> PacketTable      what the container says, and the damage that shows in it
    layout     PacketTable -> Layout       which packet is which frame, and what each depends on
    sparse     one DecodeRun -> frames     seek, decode, and check the result against the layout
    counting   every packet -> frames      for files whose timestamps prove nothing
    reader     chooses between those two, and turns frames into RGB through ``converter``

``docs/glossary.md`` defines packet, pts, keyframe, GOP and the other terms used here.
"""
