//! Reading points from, and writing indices to, NumPy's files.

use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, BufWriter, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytemuck::Pod;
use npyz::{DType, Endianness, NpyFile, NpyWriter, Order, TypeChar, WriteOptions, WriterBuilder};
use rayon::prelude::*;
use tempfile::TempPath;

use crate::matrix::{Matrix, Values};

/// Squared distances between larger values would not fit a float64.
const GREATEST_VALUE: f64 = 1e150;

/// Reads a matrix of finite floats, in either memory order and either byte order.
pub(crate) fn read(path: &Path) -> Result<Matrix> {
    read_matrix(path).with_context(|| format!("cannot read {}", path.display()))
}

fn read_matrix(path: &Path) -> Result<Matrix> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    let npy = NpyFile::new(BufReader::with_capacity(1 << 16, file));
    let npy = npy.context("it is not a .npy file as numpy.save writes them")?;
    let &[rows, width] = npy.shape() else {
        bail!("its shape is {:?}, but points are the rows of a 2-D array", npy.shape());
    };
    ensure!(width > 0, "its rows have no columns");
    let size = match npy.dtype() {
        DType::Plain(plain) if plain.type_char() == TypeChar::Float => plain.size_field(),
        _ => 0,
    };
    let bytes = rows.saturating_mul(width).saturating_mul(size);
    let is_cut = metadata.is_file() && bytes > metadata.len();
    ensure!(!is_cut, "it is truncated: too short for its {rows} x {width} values");
    let (rows, width) = (usize::try_from(rows)?, usize::try_from(width)?);
    match size {
        2 => read_values(npy, rows, width, Values::Half),
        4 => read_values(npy, rows, width, Values::Single),
        8 => read_values(npy, rows, width, Values::Double),
        _ => bail!("its dtype is {}, not float16, float32 or float64", npy.dtype().descr()),
    }
}

fn read_values<T: Pod + Sync + Into<f64>>(
    npy: NpyFile<impl Read>,
    rows: usize,
    width: usize,
    wrap: fn(Vec<T>) -> Values,
) -> Result<Matrix> {
    let mut values = Vec::new();
    values.try_reserve_exact(rows.saturating_mul(width)).context("it does not fit in memory")?;
    values.resize(rows * width, T::zeroed());

    // In bulk, since npyz's iterator over single values would take a tenth of the whole search.
    let is_native =
        matches!(npy.dtype(), DType::Plain(it) if it.endianness() == Endianness::of_machine());
    let (order, mut file) = (npy.order(), npy.into_inner());
    let mut fill = |values: &mut [T]| -> Result<()> {
        let bytes = bytemuck::cast_slice_mut(values);
        file.read_exact(bytes).map_err(explain)?;
        if !is_native {
            bytes.chunks_exact_mut(size_of::<T>()).for_each(<[u8]>::reverse);
        }
        Ok(())
    };
    if order == Order::C || values.is_empty() {
        fill(&mut values)?;
    } else {
        let mut column = vec![T::zeroed(); rows];
        for at in 0..width {
            fill(&mut column)?;
            values[at..].iter_mut().step_by(width).zip(&column).for_each(|(to, &x)| *to = x);
        }
    }
    let magnitude = magnitude(&values, width)?;
    Ok(Matrix::new(wrap(values), rows, width, magnitude))
}

/// The greatest absolute value, if all are usable.
fn magnitude<T: Copy + Sync + Into<f64>>(values: &[T], width: usize) -> Result<f64> {
    // The bits of absolute values are in their order, with NaN above all.
    let rank = |&value: &T| value.into().abs().to_bits();
    let magnitude = f64::from_bits(values.par_iter().map(rank).max().unwrap_or(0));
    if magnitude <= GREATEST_VALUE {
        return Ok(magnitude);
    }
    let at = values.iter().take_while(|value| rank(value) <= GREATEST_VALUE.to_bits()).count();
    let (row, column, value) = (at / width, at % width, values[at].into());
    bail!("row {row}, column {column} is {value:e}, which has no usable distance")
}

fn explain(error: io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => anyhow!("it is truncated"),
        _ => error.into(),
    }
}

/// A file of indices that appears, whole, only when it is finished.
pub(crate) struct Output {
    writer: NpyWriter<i64, BufWriter<File>>,
    temporary: TempPath,
    path: PathBuf,
}

impl Output {
    pub(crate) fn create(path: &Path, rows: usize, k: usize) -> Result<Self> {
        let create = || -> Result<Self> {
            let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
            ensure!(!path.exists() || path.is_file(), "it is not a regular file");
            let mut builder = tempfile::Builder::new();
            builder.permissions(Permissions::from_mode(0o666));
            let (file, temporary) =
                builder.tempfile_in(path.parent().unwrap_or(&path))?.into_parts();
            let options = WriteOptions::new().default_dtype().shape(&[rows as u64, k as u64]);
            Ok(Self { writer: options.writer(BufWriter::new(file)).begin_nd()?, temporary, path })
        };
        create().with_context(|| format!("cannot write {}", path.display()))
    }

    pub(crate) fn push(&mut self, row: &[i64]) -> io::Result<()> {
        self.writer.extend(row.iter().copied())
    }

    pub(crate) fn finish(self) -> Result<()> {
        let Self { writer, temporary, path } = self;
        let written = writer.finish().and_then(|()| Ok(temporary.persist(&path)?));
        written.with_context(|| format!("cannot write {}", path.display()))
    }
}
