//! Saving and loading an index.

use super::callbacks::{self, Callbacks};
use super::schema::Names;
use crate::call::Call;
use crate::error::c_path;
use crate::handle::{defaults, fetch, flag, Handle};
use crate::{Context, Index, IndexInfo, Placement, Result, Route, StreamRole};
use cgrt_sys::*;
use std::io::{self, Read, Write};
use std::path::Path;
use std::ptr::null_mut;

settings! {
    /// How to save an index.
    SaveOptions<'a> {
        /// Replace the index's own file even if another has changed it since. That loses the
        /// other's changes.
        overwrite: bool = false,
        /// Append to the file, as [`Index::save_changes`] does.
        changes: bool = false,
    } optional {
        /// Told how many rows are done, and how many there are. Returning false stops the save,
        /// with [`Cancelled`](crate::ErrorCode::Cancelled).
        progress: &'a mut dyn FnMut(u64, u64) -> bool,
    }
}

settings! {
    /// How to open a saved index.
    LoadOptions<'a> {
        /// Where some spaces, by name, keep their rows. This wins over `placement`.
        placements: &'a [(&'a str, Placement)] = &[],
        /// Which of the `parts` to open, from 0.
        part: u64 = 0,
        /// Cuts the rows into this many even slices, and opens one.
        parts: u64 = 1,
    } optional {
        /// Where every space keeps its rows. By default, where it did when it was saved.
        placement: Placement,
        /// Told how many rows are done, and how many there are. Returning false stops the load,
        /// with [`Cancelled`](crate::ErrorCode::Cancelled).
        progress: &'a mut dyn FnMut(u64, u64) -> bool,
        /// Gets the ways that the vectors travelled.
        route: &'a mut Route,
        /// Gets a number that tells whether all parts saw the same state of the file: the
        /// exclusive or of their residues is then 0.
        residue: &'a mut u32,
    }
}

/// A vector that gives an error, where its own `Write` would abort, when memory runs out.
struct FallibleVec(Vec<u8>);

impl Write for FallibleVec {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let reserved = self.0.try_reserve(bytes.len());
        reserved.map_err(|_| io::ErrorKind::OutOfMemory)?;
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A save holds the index as it was when the call began; searches and writes go on beside it.
///
/// In a progress closure, a reader or a writer, this crate's calls that queue work or wait give an
/// error.
impl Index {
    /// Replaces `path` atomically: a failure or a kill leaves the old file.
    ///
    /// If the index was loaded from that file or saved to it, and another has changed the file
    /// since, this fails with [`Conflict`](crate::ErrorCode::Conflict).
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_with(path, SaveOptions::default())
    }

    /// Appends what has changed since the index was loaded from `path` or saved to it, and syncs.
    /// Once it returns, a kill loses nothing.
    ///
    /// It writes the whole index to any other file, and when the changes outweigh the rest. Until
    /// then, rows that were removed stay in the file, unread. It fails as [`save`](Self::save) does.
    pub fn save_changes(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_with(path, SaveOptions::default().changes(true))
    }

    /// Either, with options.
    pub fn save_with(&self, path: impl AsRef<Path>, options: SaveOptions) -> Result<()> {
        const NAME: &str = "Index::save";
        let path = c_path(NAME, path.as_ref())?;
        let destination = cgrt_save_desc {
            path: path.as_ptr(),
            ..defaults()
        };
        self.save_destination(NAME, destination, None, options)
            .map(drop)
    }

    /// What `destination` points to outlives the call.
    fn save_destination(
        &self,
        name: &'static str,
        destination: cgrt_save_desc,
        writer: Option<&mut dyn Write>,
        options: SaveOptions,
    ) -> Result<u64> {
        let callbacks = Callbacks {
            progress: options.progress.map(|progress| progress as _),
            writer: writer.map(|writer| writer as _),
            ..Callbacks::default()
        };
        callbacks.run(name, |user_data| {
            let call = self.blocking_call(name)?;
            let desc = cgrt_save_desc {
                progress: Some(callbacks::ask_to_go_on),
                user_data,
                flags: (flag(options.overwrite, CGRT_SAVE_OVERWRITE)
                    | flag(options.changes, CGRT_SAVE_CHANGES))
                .into(),
                ..destination
            };
            // SAFETY: the handles are live, and the destination and the callbacks outlive the call.
            fetch(|length| unsafe {
                cgrt_index_save_to(self.as_raw(), call.stream(), &desc, length)
            })
        })
    }

    /// Writes the file's bytes to `writer`, flushes it, and gives their number.
    pub fn save_to(&self, mut writer: impl Write) -> Result<u64> {
        const NAME: &str = "Index::save_to";
        let destination = cgrt_save_desc {
            write: Some(callbacks::write),
            ..defaults()
        };
        let length =
            self.save_destination(NAME, destination, Some(&mut writer), Default::default())?;
        let flushed = writer.flush().map(|()| length);
        flushed.map_err(|error| crate::Error::from_io(NAME, &error))
    }

    /// The file's bytes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = FallibleVec(Vec::new());
        self.save_to(&mut bytes).map(|_| bytes.0)
    }

    /// Opens a saved index, whichever backend or release saved it.
    pub fn load(context: &Context, path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(context, path, LoadOptions::default())
    }

    /// The same, with options, such as keeping the rows on the host.
    pub fn load_with(
        context: &Context,
        path: impl AsRef<Path>,
        options: LoadOptions,
    ) -> Result<Self> {
        const NAME: &str = "Index::load";
        let path = c_path(NAME, path.as_ref())?;
        let source = cgrt_load_desc {
            path: path.as_ptr(),
            ..defaults()
        };
        Self::load_source(context, NAME, source, None, options)
    }

    /// Opens an index from what [`save_to`](Self::save_to) wrote, or from a file's bytes.
    pub fn load_from(
        context: &Context,
        mut reader: impl Read,
        options: LoadOptions,
    ) -> Result<Self> {
        let source = cgrt_load_desc {
            read: Some(callbacks::read),
            ..defaults()
        };
        Self::load_source(
            context,
            "Index::load_from",
            source,
            Some(&mut reader),
            options,
        )
    }

    /// Opens an index from what [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(context: &Context, bytes: &[u8], options: LoadOptions) -> Result<Self> {
        let source = cgrt_load_desc {
            memory: bytes.as_ptr().cast(),
            bytes: bytes.len() as u64,
            ..defaults()
        };
        Self::load_source(context, "Index::from_bytes", source, None, options)
    }

    /// What `source` points to outlives the call.
    fn load_source(
        context: &Context,
        name: &'static str,
        source: cgrt_load_desc,
        reader: Option<&mut dyn Read>,
        options: LoadOptions,
    ) -> Result<Self> {
        let callbacks = Callbacks {
            progress: options.progress.map(|progress| progress as _),
            reader: reader.map(|reader| reader as _),
            ..Callbacks::default()
        };
        let (mut route, mut names) = (0, Names::default());
        let placed_spaces = options.placements.iter().map(|it| names.keep(name, it.0));
        let placed_spaces = placed_spaces.collect::<Result<Vec<_>>>()?;
        let placements = Vec::from_iter(options.placements.iter().map(|it| it.1 as u32));
        let residue = options.residue.map_or(null_mut(), |it| it as *mut u32);
        let handle = callbacks.run(name, |user_data| {
            let desc = cgrt_load_desc {
                route: &mut route,
                placement: options.placement.map_or(source.placement, |it| it as u32),
                placed_spaces: placed_spaces.as_ptr(),
                placements: placements.as_ptr(),
                placement_count: placements.len() as u64,
                part: options.part,
                parts: options.parts,
                progress: Some(callbacks::ask_to_go_on),
                user_data,
                ..source
            };
            let stream = context.stream(StreamRole::Similarity)?;
            let call = Call::beside(&stream, name)?;
            // SAFETY: the source, the lists and the callbacks outlive the call.
            Handle::create(|made| unsafe {
                cgrt_index_load_from(call.stream(), &desc, residue, made)
            })
        })?;
        if let Some(wanted) = options.route {
            *wanted = Route::from_raw(route);
        }
        Self::own(context, handle)
    }

    /// Describes a saved index and verifies its checksums, without loading it. `progress` is told
    /// how many rows are done, and how many there are.
    pub fn inspect(
        path: impl AsRef<Path>,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<IndexInfo> {
        const NAME: &str = "Index::inspect";
        let path = c_path(NAME, path.as_ref())?;
        let mut go_on = |done, total| {
            progress(done, total);
            true
        };
        Callbacks::with_progress(&mut go_on).run(NAME, |data| {
            // SAFETY: all of them outlive the call.
            IndexInfo::read(|info| unsafe {
                cgrt_index_inspect(path.as_ptr(), Some(callbacks::report), data, info)
            })
        })
    }
}
