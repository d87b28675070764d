"""`stoker.Stream` and `stoker.pack`.

    source --cut--> spans --dealt--> a partition's tracks --read--> chunks --process--> samples
    a few chunks --shuffled together--> window --a rank's turns--> batch --transform, collate--> trainer

`layout`, `dealing`, `weights` and `turns` compute the order. They are pure, and part of the stored format.
`reading`, `partition` and `plan` run in the trainer, and turn that order into tasks for `worker`.
"""
