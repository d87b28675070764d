"""Moving values between processes. It knows nothing of datasets.

value --encode--> Packed --Channel.send--> socket --Channel.receive--> Packed --decode--> value
                    '-- large buffers: Arena ==== shared memory ====> ArenaReader --'
                                         '--<-- SegmentStore --<-----'  a former worker's memory
"""
