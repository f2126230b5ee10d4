//! `farside.Peer`, and its views of another engine's memory.

use crate::{
    arguments::{Blob, Described, Notice, Our, Whole, several},
    errors::{OrRaise, invalid},
    holding::{Anchor, Heavy},
    numbers::List,
    pages::{Pages, RemotePages},
    region::Region,
    transfer::Transfer,
    waiting::{interruptibly, submit},
};
use farside::{Atomic, AtomicOp, Notify, Width};
use pyo3::{
    prelude::*,
    types::{IntoPyDict, PyDict, PyTuple},
};

/// Another engine. Two are equal if they lead to the same run of the same engine.
///
/// If it is lost, its transfers fail, and one from `Engine.connect` connects again when it is next used.
/// A method that raises has posted nothing, unless it also waits.
#[pyclass(module = "farside", frozen, weakref)]
pub struct Peer(pub farside::Peer, pub Anchor);

fn notify(notice: &Option<Notice>) -> Notify<'_> {
    notice.as_ref().map_or(Notify::None, Notice::notify)
}

#[pymethods]
#[allow(clippy::too_many_arguments, reason = "they are Python's")]
impl Peer {
    /// The id of this run of its engine.
    #[getter]
    fn id(&self) -> u64 {
        self.0.id().0
    }

    /// The name of its engine.
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    /// The provider and devices that reach it, and why the other providers lost.
    #[getter]
    fn path(&self, py: Python<'_>) -> Path {
        Path(py.detach(|| self.0.path()))
    }

    /// Whether it is connected, as far as we know.
    #[getter]
    fn connected(&self, py: Python<'_>) -> bool {
        py.detach(|| self.0.is_connected())
    }

    /// The memory that a descriptor of one of its regions, or of a granted range, names.
    fn region(&self, py: Python<'_>, descriptor: Blob) -> PyResult<RemoteRegion> {
        let (peer, descriptor) = (self.0.clone(), descriptor.as_ref().to_vec());
        interruptibly(py, move || peer.region(descriptor)).map(|region| RemoteRegion(Heavy::new(region)))
    }

    /// Views its regions, such as one for each layer of a model, as pages of `page_bytes`.
    fn pages(&self, remotes: &Bound<'_, PyAny>, page_bytes: Whole<usize>) -> PyResult<RemotePages> {
        let py = remotes.py();
        let remotes = several::<RemoteRegion>(remotes)?;
        let remotes: Vec<_> = remotes.iter().map(|remote| &*remote.get().0).collect();
        py.detach(|| self.0.pages(remotes, page_bytes.0)).map(|pages| RemotePages(Heavy::new(pages))).or_raise()
    }

    /// The pages that a descriptor from `Pages.grant` names, numbered from 0 in the order that they were granted.
    fn granted_pages(&self, py: Python<'_>, descriptor: Blob) -> PyResult<RemotePages> {
        py.detach(|| self.0.granted_pages(&descriptor)).map(|pages| RemotePages(Heavy::new(pages))).or_raise()
    }

    /// Starts copying `sizes` bytes from `local_offsets` in `region` to `remote_offsets` in `remote`, then notifies.
    ///
    /// Each of the three is a sequence or an array, or one integer for every entry. They may change once this returns.
    #[pyo3(signature = (region, local_offsets, remote, remote_offsets, sizes, notify=None))]
    fn write(
        &self,
        py: Python<'_>,
        region: Our<'_, Region>,
        local_offsets: List,
        remote: Our<'_, RemoteRegion>,
        remote_offsets: List,
        sizes: List,
        notify: Option<Notice>,
    ) -> PyResult<Transfer> {
        let (region, notify) = (region.0.slot.get()?, self::notify(&notify));
        submit(py, || self.0.write(&{ region }, &local_offsets, &remote.0.0, &remote_offsets, &sizes, notify))
    }

    /// As `write`, but from `remote` to `region`. The notification tells the peer that its source is free.
    #[pyo3(signature = (region, local_offsets, remote, remote_offsets, sizes, notify=None))]
    fn read(
        &self,
        py: Python<'_>,
        region: Our<'_, Region>,
        local_offsets: List,
        remote: Our<'_, RemoteRegion>,
        remote_offsets: List,
        sizes: List,
        notify: Option<Notice>,
    ) -> PyResult<Transfer> {
        let (region, notify) = (region.0.slot.get()?, self::notify(&notify));
        submit(py, || self.0.read(&{ region }, &local_offsets, &remote.0.0, &remote_offsets, &sizes, notify))
    }

    /// Starts copying pages `local_indices` of each local region to pages `remote_indices` of its remote counterpart.
    #[pyo3(signature = (local, local_indices, remote, remote_indices, notify=None))]
    fn write_pages(
        &self,
        py: Python<'_>,
        local: Our<'_, Pages>,
        local_indices: List,
        remote: Our<'_, RemotePages>,
        remote_indices: List,
        notify: Option<Notice>,
    ) -> PyResult<Transfer> {
        let (local, notify) = (local.0.slot.get()?, self::notify(&notify));
        submit(py, || self.0.write_pages(&{ local }, &local_indices, &remote.0.0, &remote_indices, notify))
    }

    /// As `write_pages`, but from `remote` to `local`.
    #[pyo3(signature = (local, local_indices, remote, remote_indices, notify=None))]
    fn read_pages(
        &self,
        py: Python<'_>,
        local: Our<'_, Pages>,
        local_indices: List,
        remote: Our<'_, RemotePages>,
        remote_indices: List,
        notify: Option<Notice>,
    ) -> PyResult<Transfer> {
        let (local, notify) = (local.0.slot.get()?, self::notify(&notify));
        submit(py, || self.0.read_pages(&{ local }, &local_indices, &remote.0.0, &remote_indices, notify))
    }

    /// Adds `value` to the aligned 64-bit word at `offset`, wrapping, and returns its old value, unsigned.
    fn fetch_add(
        &self,
        py: Python<'_>,
        remote: Our<'_, RemoteRegion>,
        offset: Whole<u64>,
        value: Operand,
    ) -> PyResult<u64> {
        self.atomic(py, remote.0, offset, Atomic::add(word(value, Width::U64)?))?.value(py, None)
    }

    /// Stores `new` in the aligned 64-bit word at `offset` if that holds `expected`, and returns its old value.
    fn compare_swap(
        &self,
        py: Python<'_>,
        remote: Our<'_, RemoteRegion>,
        offset: Whole<u64>,
        expected: Operand,
        new: Operand,
    ) -> PyResult<u64> {
        let atomic = Atomic::compare_swap(word(expected, Width::U64)?, word(new, Width::U64)?);
        self.atomic(py, remote.0, offset, atomic)?.value(py, None)
    }

    /// Starts an atomic on the aligned, unsigned word of `bits` at `offset`. `Transfer.value` gives its old value.
    ///
    /// `op` is "add", "swap", "compare_swap" (with `expected`), "and", "or", "xor", "min" or "max".
    #[pyo3(signature = (remote, offset, op, operand, *, expected=None, bits=64))]
    fn start_atomic(
        &self,
        py: Python<'_>,
        remote: Our<'_, RemoteRegion>,
        offset: Whole<u64>,
        op: &str,
        operand: Operand,
        expected: Option<Operand>,
        bits: i64,
    ) -> PyResult<Transfer> {
        let width = match bits {
            32 => Width::U32,
            64 => Width::U64,
            _ => return Err(invalid(format!("an atomic's word has 32 or 64 bits, not {bits}"))),
        };
        let op = match (op.trim().to_ascii_lowercase().as_str(), expected) {
            ("add", None) => AtomicOp::Add,
            ("swap", None) => AtomicOp::Swap,
            ("compare_swap", Some(expected)) => AtomicOp::CompareSwap { expected: word(expected, width)? },
            ("and", None) => AtomicOp::And,
            ("or", None) => AtomicOp::Or,
            ("xor", None) => AtomicOp::Xor,
            ("min", None) => AtomicOp::Min,
            ("max", None) => AtomicOp::Max,
            _ => {
                return Err(invalid(format!(
                    "{op:?} must be add, swap, and, or, xor, min or max without `expected`, or compare_swap with it"
                )));
            }
        };
        self.atomic(py, remote.0, offset, Atomic { op, width, operand: word(operand, width)? })
    }

    /// Sends a notification that follows no data, and waits until it is delivered.
    fn notify(&self, py: Python<'_>, payload: Notice) -> PyResult<()> {
        self.start_notify(py, payload)?.value(py, None).map(drop)
    }

    /// As `notify`, without the wait. Those of one thread arrive in order.
    fn start_notify(&self, py: Python<'_>, payload: Notice) -> PyResult<Transfer> {
        submit(py, || self.0.start_notify(payload.notify()))
    }

    /// Disconnects, which fails the transfers under way in both directions.
    ///
    /// If `connect` was called more than once for this peer, the connection stays until each result is closed.
    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }

    fn __eq__(&self, other: &Self) -> bool {
        self.0 == other.0
    }

    fn __hash__(&self) -> u64 {
        self.id()
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) {
        self.close(py);
    }

    fn __repr__(&self) -> String {
        format!("<farside.Peer {:?}>", self.0.name())
    }
}

impl Peer {
    fn atomic(&self, py: Python<'_>, remote: &RemoteRegion, offset: Whole<u64>, atomic: Atomic) -> PyResult<Transfer> {
        submit(py, || self.0.start_atomic(&remote.0, offset.0, atomic))
    }
}

type Operand = Whole<i128>;

/// A word that holds `operand`, signed or unsigned.
fn word(Whole(operand): Operand, width: Width) -> PyResult<u64> {
    let bits = 8 * width.bytes();
    if !(-1 << (bits - 1)..1 << bits).contains(&operand) {
        return Err(invalid(format!("{operand} does not fit a word of {bits} bits")));
    }
    Ok(operand.rem_euclid(1 << bits) as u64)
}

/// A peer's region, or a range that it granted. Offsets count from its start.
#[pyclass(module = "farside", frozen, weakref)]
pub struct RemoteRegion(pub Heavy<farside::RemoteRegion>);

#[pymethods]
impl RemoteRegion {
    /// The length in bytes.
    #[getter]
    fn nbytes(&self) -> u64 {
        self.0.len()
    }

    /// Whether it is mapped into this process, so that transfers copy to and from it directly.
    #[getter]
    fn mapped(&self) -> bool {
        self.0.is_mapped()
    }

    fn __len__(&self) -> usize {
        self.0.len() as usize
    }

    fn __repr__(&self) -> String {
        format!("<farside.RemoteRegion of {} bytes>", self.0.len())
    }
}

/// How a peer is reached.
#[pyclass(module = "farside", frozen)]
pub struct Path(farside::Path);

#[pymethods]
impl Path {
    /// The provider that carries the data.
    #[getter]
    fn provider(&self) -> &str {
        &self.0.provider
    }

    /// The pairs of our device and the peer's that transfers are striped over.
    #[getter]
    fn rails(&self) -> Vec<(&str, &str)> {
        self.0.rails.iter().map(|rail| (&*rail.device, &*rail.peer_device)).collect()
    }

    /// The peer's end of the control connection; `None` if that is a Unix socket on this host.
    #[getter]
    fn socket(&self) -> Option<String> {
        self.0.socket.map(|socket| socket.to_string())
    }

    /// Every other provider, with the reason that it lost.
    #[getter]
    fn passed_over<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.0.passed_over.iter().map(|other| (&other.provider, &other.reason)).into_py_dict(py)
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    fn __repr__(&self) -> String {
        format!("<farside.Path: {}>", self.0)
    }
}

impl Described for Peer {
    const WANTED: &str = "a Peer";
}

impl Described for RemoteRegion {
    const WANTED: &str = "a RemoteRegion, from `peer.region`";
}
