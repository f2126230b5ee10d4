//! libfabric reads its settings once for the whole process, so the provider that opens first decides for the others.

use crate::{Outcome, bed::*, far::Far};
use farside::ErrorKind;

crate::cases![rxm_works_after_tcp, rxm_with_other_buffers_than_its_peers_is_refused];

fn needs_rxm(bed: &Bed) -> Outcome {
    if bed.provider == "ofi:tcp;ofi_rxm" { Ok(()) } else { Err("it is about another provider") }
}

fn rxm_works_after_tcp(bed: &Bed) -> Outcome {
    needs_rxm(bed)?;
    crate::child::alone(bed, |bed| {
        let pairs = [Bed::new("ofi:tcp").pair(), bed.pair()];
        pairs.iter().for_each(|pair| pair.assert_works(1_000_000));
        Ok(())
    })
}

fn rxm_with_other_buffers_than_its_peers_is_refused(bed: &Bed) -> Outcome {
    needs_rxm(bed)?;
    let far = Far::start(&bed.behind("env FI_OFI_RXM_BUFFER_SIZE=8192"), "far");
    let refused = bed.near().connect(far.call((), |side, ()| side.engine.address()));
    assert_fails(refused, ErrorKind::Unavailable, &["the peer's 8192", "FI_OFI_RXM_BUFFER_SIZE"]);
    Ok(())
}
