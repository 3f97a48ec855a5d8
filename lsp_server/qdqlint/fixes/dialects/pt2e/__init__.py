"""The dialect of PT2E's quantizers: XNNPACK's, X86's, Arm's and the user's own."""
