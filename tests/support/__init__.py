"""What tests share: the chip's rules, mocked hosts, made-up releases and the offline compiler."""
