//! `test-server [DESCRIPTORS]`: accepts everyone, and advertises one region of 16 MiB in its Reply.

use std::collections::HashMap;
use std::sync::Mutex;

use iwarp_tests::endpoint::{Endpoint, defaults};
use rnic_sim::Event;

fn main() {
    iwarp_tests::process::limit_descriptors(std::env::args().nth(1).map(|count| count.parse().unwrap()));
    let server = Endpoint::default();
    let (region, events) = (server.region(16 << 20), server.pd.device().events());
    region.with_mut(|bytes| bytes.fill(1));
    let listener = server.listen(&defaults().private_data(region.remote().to_bytes()));
    println!("listening on {}", listener.local_addr());
    let clients = Mutex::new(HashMap::new());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while let Some(event) = events.next().wait() {
                if let Event::QpClosed { qp, .. } | Event::QpFailed { qp, .. } = event {
                    clients.lock().unwrap().remove(&qp);
                }
            }
        });
        while let Ok(request) = listener.next().wait() {
            let (qp, mut clients) = (server.pd.create_qp(&server.cq).unwrap(), clients.lock().unwrap());
            if request.accept(&qp).is_ok() {
                clients.insert(qp.id(), qp);
            }
        }
    });
}
