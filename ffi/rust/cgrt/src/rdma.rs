//! Reads and writes of another process's buffers through UCX, with [`Ring::get`](crate::Ring::get)
//! and [`Ring::put`](crate::Ring::put).
//!
//! Peers must be trusted: nothing is authenticated or encrypted, and the checks catch mistakes, not
//! attacks.

use crate::error::{c_string, check};
use crate::handle::{defaults, fetch, flag, text, Handle};
use crate::{Buffer, Context, Result};
use cgrt_sys::*;
use std::ffi::CString;
use std::ptr::null;

config! {
    /// How to make a [`Node`].
    NodeConfig {
        /// A peer that finishes nothing for this long counts as dead: 10,000.
        timeout_ms: u64 = defaults::<cgrt_rdma_config>().timeout_ms,
        /// How many unused registrations to keep: 64.
        cache_entries: u64 = defaults::<cgrt_rdma_config>().cache_entries,
        /// Treat every buffer as memory that UCX cannot reach.
        always_stage: bool = false,
    } optional {
        /// The only network interfaces to use, such as "eth1". With none, only this machine's
        /// processes are reached.
        interfaces: String,
        /// As `UCX_TLS`, such as "tcp".
        transports: String,
    }
}

report! {
    /// Of the registration cache.
    NodeStats from raw: cgrt_rdma_stats {
        /// Registrations held.
        entries: u64,
        /// Their size.
        bytes: u64,
        /// Registrations that were reused.
        hits: u64,
        /// Those that had to be made.
        misses: u64,
        /// Dropped to stay within `cache_entries`.
        evictions: u64,
        /// Dropped because their memory went away.
        invalidations: u64,
    }
}

/// What peers may do with a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Get only.
    Read,
    /// Put only.
    Write,
    /// Both.
    ReadWrite,
}

/// What a peer opens a region by.
pub type Descriptor = [u8; CGRT_REGION_DESCRIPTOR_BYTES as usize];

/// This process's end of any number of connections, with a thread that serves them.
#[derive(Debug)]
pub struct Node(Handle<cgrt_rdma>, Context);

/// A connection to another node. Once it has failed, connect again.
#[derive(Debug)]
pub struct Peer(Handle<cgrt_peer>, Context);

/// A buffer that peers may use. Dropping it waits for what they have in flight.
#[derive(Debug)]
pub struct Region {
    handle: Handle<cgrt_region>,
    _context: Context,
}

/// A peer's region.
#[derive(Debug)]
pub struct Remote {
    handle: Handle<cgrt_remote>,
    _context: Context,
}

impl Node {
    /// Without UCX it fails with [`LibraryAbsent`](crate::ErrorCode::LibraryAbsent).
    pub fn new(context: &Context, config: &NodeConfig) -> Result<Self> {
        let in_c = |name, text: &Option<String>| {
            text.as_ref()
                .map(|it| c_string("Node::new", name, it.as_bytes()))
                .transpose()
        };
        let interfaces = in_c("interfaces", &config.interfaces)?;
        let transports = in_c("transports", &config.transports)?;
        let pointer = |text: &Option<CString>| text.as_ref().map_or(null(), |it| it.as_ptr());
        let raw = cgrt_rdma_config {
            interfaces: pointer(&interfaces),
            transports: pointer(&transports),
            timeout_ms: config.timeout_ms,
            cache_entries: config.cache_entries,
            flags: flag(config.always_stage, CGRT_RDMA_ALWAYS_STAGE),
            ..defaults()
        };
        // SAFETY: the context is live, and the strings outlive the call.
        let handle =
            Handle::create(|made| unsafe { cgrt_rdma_create(context.as_raw(), &raw, made) })?;
        Ok(Self(handle, context.clone()))
    }

    /// What a peer needs to connect. Send it any way you like.
    pub fn address(&self) -> Result<&[u8]> {
        let (mut start, mut size) = (null(), 0);
        // SAFETY: the handle is live, and the address lives as long as the node.
        unsafe {
            check(cgrt_rdma_get_address(self.0.raw(), &mut start, &mut size))?;
            Ok(std::slice::from_raw_parts(start, size as usize))
        }
    }

    /// Succeeds if a network card can reach the device's memory; else the error says why not.
    pub fn check_gpudirect(&self) -> Result<()> {
        // SAFETY: the handle is live.
        check(unsafe { cgrt_rdma_check_gpudirect(self.0.raw()) })
    }

    /// Of its registration cache.
    pub fn stats(&self) -> Result<NodeStats> {
        // SAFETY: the handle is live.
        NodeStats::read(|stats| unsafe { cgrt_rdma_get_stats(self.0.raw(), stats) })
    }

    /// Waits until the node at `address` answers, which it does by itself.
    pub fn connect(&self, address: &[u8]) -> Result<Peer> {
        let (start, size) = (address.as_ptr(), address.len() as u64);
        // SAFETY: the handle is live, and the address has that size.
        let handle =
            Handle::create(|made| unsafe { cgrt_peer_connect(self.0.raw(), start, size, made) })?;
        Ok(Peer(handle, self.1.clone()))
    }

    /// Offers a buffer of the node's context to peers. The region keeps its memory.
    pub fn register(&self, buffer: &Buffer, access: Access) -> Result<Region> {
        let access = flag(access != Access::Write, CGRT_ACCESS_READ)
            | flag(access != Access::Read, CGRT_ACCESS_WRITE);
        // SAFETY: the handles are live.
        let handle = Handle::create(|made| unsafe {
            cgrt_region_create(self.0.raw(), buffer.as_raw(), access, made)
        })?;
        Ok(Region {
            handle,
            _context: self.1.clone(),
        })
    }
}

impl Peer {
    /// What UCX chose, such as "tcp/lo".
    pub fn transports(&self) -> &str {
        // SAFETY: the string lives as long as the peer.
        unsafe { text(cgrt_peer_get_transports(self.0.raw())) }
    }

    /// Opens one of its regions.
    pub fn open(&self, descriptor: &Descriptor) -> Result<Remote> {
        // SAFETY: the handle is live, and the descriptor has its size.
        let handle = Handle::create(|made| unsafe {
            cgrt_remote_open(self.0.raw(), descriptor.as_ptr(), made)
        })?;
        Ok(Remote {
            handle,
            _context: self.1.clone(),
        })
    }
}

impl Region {
    /// Send it to the peers any way you like.
    pub fn descriptor(&self) -> Result<Descriptor> {
        // SAFETY: the handle is live, and the descriptor has its size.
        fetch(|bytes: &mut Descriptor| unsafe {
            cgrt_region_get_descriptor(self.handle.raw(), bytes.as_mut_ptr())
        })
    }
}

impl Remote {
    pub(crate) fn raw(&self) -> *mut cgrt_remote {
        self.handle.raw()
    }

    /// In bytes.
    pub fn size(&self) -> u64 {
        // SAFETY: the handle is live.
        unsafe { cgrt_remote_get_size(self.raw()) }
    }

    /// What its owner allows.
    pub fn access(&self) -> Access {
        // SAFETY: the handle is live.
        match unsafe { cgrt_remote_get_access(self.raw()) } {
            CGRT_ACCESS_READ => Access::Read,
            CGRT_ACCESS_WRITE => Access::Write,
            _ => Access::ReadWrite,
        }
    }
}
