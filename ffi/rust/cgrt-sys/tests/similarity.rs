use cgrt_sys::*;
use std::ffi::{c_void, CStr};
use std::mem::{size_of, size_of_val, zeroed};
use std::ptr::{null, null_mut};

const DIM: usize = 96;

unsafe fn check(error: *mut cgrt_error) {
    assert!(
        error.is_null(),
        "{:?}",
        CStr::from_ptr(cgrt_error_get_message(error))
    );
}

fn rows(count: usize, phase: f32) -> Vec<f32> {
    (0..count * DIM)
        .map(|i| (i as f32 * 0.37 + phase).sin() + 0.5)
        .collect()
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter()
        .zip(b)
        .map(|(&x, &y)| f64::from(x) * f64::from(y))
        .sum()
}

unsafe fn similarity(queries: &[f32], corpus: &[f32]) -> Vec<f32> {
    let (mut context, mut stream, mut pool) = (null_mut(), null_mut(), null_mut());
    check(cgrt_context_create(null(), &mut context));
    if std::env::var("CGRT_REQUIRE_GPU").as_deref() == Ok("1") {
        assert_eq!(cgrt_context_get_backend(context), CGRT_BACKEND_CUDA);
    }
    check(cgrt_stream_get(context, CGRT_ROLE_SIMILARITY, &mut stream));
    check(cgrt_pool_create(context, null(), &mut pool));

    let mut desc: cgrt_similarity_desc = zeroed();
    cgrt_similarity_desc_init(&mut desc, size_of::<cgrt_similarity_desc>() as u64);
    assert_eq!(desc.score_ld, CGRT_AUTO);
    desc.query_count = (queries.len() / DIM) as u64;
    desc.corpus_count = (corpus.len() / DIM) as u64;
    desc.dim = DIM as u64;
    let mut scores = vec![f32::NAN; (desc.query_count * desc.corpus_count) as usize];

    let blocks = [queries, corpus, &scores].map(|values| {
        let (mut block, bytes): (*mut c_void, _) = (null_mut(), size_of_val(values) as u64);
        check(cgrt_pool_alloc(pool, stream, bytes, &mut block));
        check(cgrt_memory_copy(
            stream,
            block,
            values.as_ptr().cast(),
            bytes,
        ));
        block
    });
    check(cgrt_similarity_compute(
        stream,
        &desc,
        blocks[0],
        null(),
        blocks[1],
        null(),
        blocks[2],
    ));
    let bytes = size_of_val(scores.as_slice()) as u64;
    check(cgrt_memory_copy(
        stream,
        scores.as_mut_ptr().cast(),
        blocks[2],
        bytes,
    ));

    for block in blocks {
        check(cgrt_pool_free(pool, stream, block));
    }
    cgrt_context_destroy(context);
    cgrt_stream_destroy(stream);
    cgrt_pool_destroy(pool);
    scores
}

#[test]
fn similarity_matches_float64() {
    let (queries, corpus) = (rows(20, 0.0), rows(50, 1.0));
    let scores = unsafe { similarity(&queries, &corpus) };
    for (query, got) in queries.chunks(DIM).zip(scores.chunks(50)) {
        for (row, &score) in corpus.chunks(DIM).zip(got) {
            let want = dot(query, row) / (dot(query, query) * dot(row, row)).sqrt();
            assert!(
                (f64::from(score) - want).abs() <= 1e-5,
                "{score} is not {want}"
            );
        }
    }
}
