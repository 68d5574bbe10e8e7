use std::fs::{self, File};
use std::path::Path;
use std::sync::Mutex;

use half::f16;
use npyz::{NpyFile, Order, Serialize, WriteOptions, WriterBuilder};
use tempfile::{TempDir, tempdir};

use super::*;

type Points = Vec<Vec<f64>>;

/// A device has one budget at a time.
static DEVICE: Mutex<()> = Mutex::new(());

fn points(rows: usize, seed: u64, place: impl Fn(usize, f64) -> f64) -> Points {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..rows).map(|row| (0..11).map(|_| place(row, rng.f64())).collect()).collect()
}

fn save_as<T: Serialize>(
    path: &Path,
    rows: &Points,
    dtype: &str,
    order: Order,
    cast: fn(f64) -> T,
) {
    let width = rows.first().map_or(11, Vec::len);
    let values: Vec<_> = match order {
        Order::C => rows.concat(),
        Order::Fortran => (0..width).flat_map(|at| rows.iter().map(move |row| row[at])).collect(),
    };
    let options = WriteOptions::new().dtype(npyz::DType::Plain(dtype.parse().unwrap()));
    let options = options.order(order).shape(&[rows.len() as u64, width as u64]);
    let mut writer = options.writer(File::create(path).unwrap()).begin_nd().unwrap();
    writer.extend(values.into_iter().map(cast)).unwrap();
    writer.finish().unwrap();
}

fn folder_with(data: &Points, queries: &Points) -> TempDir {
    let folder = tempdir().unwrap();
    save_as(&folder.path().join("data"), data, "<f8", Order::C, |x| x);
    save_as(&folder.path().join("queries"), queries, "<f8", Order::C, |x| x);
    folder
}

fn nearest(folder: &TempDir, k: usize, memory: &str) -> Result<Vec<i64>> {
    nearest_on("host", folder, k, memory)
}

fn nearest_on(backend: &str, folder: &TempDir, k: usize, memory: &str) -> Result<Vec<i64>> {
    let path = |name| folder.path().join(name);
    let files = ["data", "queries", "out"].map(|name| format!("--{name}={}", path(name).display()));
    let flags = ["nearest", "--backend", backend, "--memory", memory, "-k", &k.to_string()]
        .map(String::from);
    let _turn = DEVICE.lock();
    run(Args::try_parse_from(flags.into_iter().chain(files))?)?;
    Ok(NpyFile::new(File::open(path("out"))?)?.into_vec()?)
}

fn brute_force(data: &Points, queries: &Points, k: usize) -> Vec<i64> {
    let neighbours = |query: &Vec<f64>| {
        let distance = |row: &Vec<f64>| row.iter().zip(query).map(|(a, b)| (a - b).powi(2)).sum();
        let mut all: Vec<(f64, i64)> = data.iter().map(distance).zip(0..).collect();
        all.sort_by(|a, b| a.0.total_cmp(&b.0));
        all.into_iter().take(k).map(|(_, row)| row)
    };
    queries.iter().flat_map(neighbours).collect()
}

#[test]
fn awkward_data_gives_the_exact_neighbours_in_many_batches() {
    assert_exact_on("host");
}

#[test]
#[ignore = "needs an OpenCL driver; .ci/opencl runs it"]
fn the_opencl_kernels_give_the_same() {
    assert_exact_on("opencl");
}

fn assert_exact_on(backend: &str) {
    type Place = fn(usize, f64) -> f64;
    let kinds: [(&str, Place); 7] = [
        ("plain", |_, x| x),
        ("far from the origin", |_, x| x + 1e9),
        ("two distant clusters", |row, x| x + (row % 2) as f64 * 1e7),
        ("an outlier", |row, x| if row == 5 { 1e30 } else { x }),
        ("duplicates", |row, x| if row % 3 == 0 { x } else { 0.5 }),
        ("huge", |_, x| x * 1e100),
        ("tiny", |_, x| x * 1e-100),
    ];
    for (kind, place) in kinds {
        let (data, queries) = (points(600, 1, place), points(40, 2, place));
        let found = nearest_on(backend, &folder_with(&data, &queries), 7, "64KiB").unwrap();
        assert_eq!(found, brute_force(&data, &queries, 7), "{kind}");
    }
}

#[test]
fn k_may_be_every_row_and_there_may_be_no_queries() {
    let (data, queries) = (points(30, 1, |_, x| x), points(3, 2, |_, x| x));
    let found = nearest(&folder_with(&data, &queries), 30, "1MiB").unwrap();
    assert_eq!(found, brute_force(&data, &queries, 30));
    assert!(nearest(&folder_with(&data, &vec![]), 1, "1MiB").unwrap().is_empty());
}

#[test]
fn precision_and_order_do_not_change_the_result() {
    let exact_in_half = |_, x: f64| (x * 1024.0).floor();
    let (data, queries) = (points(50, 1, exact_in_half), points(9, 2, exact_in_half));
    let folder = folder_with(&data, &queries);
    save_as(&folder.path().join("data"), &data, "<f2", Order::Fortran, f16::from_f64);
    save_as(&folder.path().join("queries"), &queries, ">f4", Order::C, |x| x as f32);
    assert_eq!(nearest(&folder, 5, "1MiB").unwrap(), brute_force(&data, &queries, 5));
}

#[test]
fn bad_input_names_its_cause_and_leaves_no_output() {
    let good = points(600, 1, |_, x| x);
    let refuses = |folder: &TempDir, k, memory, cause: &str| {
        let error = format!("{:#}", nearest(folder, k, memory).unwrap_err());
        assert!(error.contains(cause), "{error}");
        assert_eq!(fs::read_dir(folder).unwrap().count(), 2, "{error}");
    };
    let with_nan = points(4, 1, |row, x| if row == 2 { f64::NAN } else { x });
    refuses(&folder_with(&good, &with_nan), 1, "1MiB", "row 2, column 0 is NaN");
    refuses(
        &folder_with(&good, &vec![vec![0.0; 3]]),
        1,
        "1MiB",
        "11 columns but the queries have 3",
    );

    let folder = folder_with(&good, &good);
    refuses(&folder, 601, "1MiB", "only 600 rows");
    refuses(&folder, 1, "16KiB", "cannot put the data");
    refuses(&folder, 1, "30KiB", "not even the smallest batch fits");
    let data = folder.path().join("data");
    let bytes = fs::read(&data).unwrap();
    for (kept, cause) in [(bytes.len() - 1, "truncated"), (500, "truncated"), (3, "not a .npy")] {
        fs::write(&data, &bytes[..kept]).unwrap();
        refuses(&folder, 1, "1MiB", cause);
    }
    save_as(&data, &good, "<i4", Order::C, |x| x as i32);
    refuses(&folder, 1, "1MiB", "its dtype is '<i4'");
}
