//! The target for rnic-sim: two endpoints on loopback under random calls, checked against a plan.

use std::sync::LazyLock;

use rnic_sim::{
    Buffer, Completion, CompletionKind, Device, Error, Listener, MemoryRegion, RecvRequest, RegionOptions,
    Rtr, SendRequest,
};

use crate::dice::Dice;
use crate::endpoint::{self, Endpoint, LOOPBACK, all_rights, defaults, finish};
use crate::plan::{Action, Plan, Step};

/// Tells receives from the other requests.
const RECEIVE: u64 = 1 << 32;

static SERVER: LazyLock<(Device, Listener)> = LazyLock::new(|| {
    let device = Device::new().unwrap();
    let listener = device.listen(LOOPBACK, &defaults().crc(false)).unwrap();
    (device, listener)
});

struct Side {
    end: Endpoint,
    open: MemoryRegion,
    disposable: MemoryRegion,
    plan: Plan,
    posted: usize,
    completions: Vec<Completion>,
}

/// Every request completes once and in order, with the data of the plan, however the connection ends.
pub fn api(input: &[u8]) {
    let dice = &mut Dice::from_input(input);
    let (device, listener) = &*SERVER;
    let plans = [(); 2].map(|()| Plan::new(dice, true));
    let rooms = [1, 0].map(|peer| {
        (
            plans[peer].history[0].clone(),
            plans[peer].messages().map(|step| step.data.len()).collect::<Vec<_>>(),
        )
    });
    let mut rooms = rooms.into_iter();
    let mut sides = plans.map(|plan| {
        let (end, (memory, lens)) = (Endpoint::on(&device.create_pd()), rooms.next().unwrap());
        let receives = lens
            .iter()
            .zip(RECEIVE..)
            .map(|(len, id)| RecvRequest::new(id, buffer(dice, &end, vec![0; *len])));
        end.qp.post_recv_list(receives.collect::<Vec<_>>()).unwrap();
        let open = end.pd.register(memory, RegionOptions::new(all_rights()).base(dice.bits(32))).unwrap();
        Side { disposable: end.region(1), open, end, plan, posted: 0, completions: Vec::new() }
    });
    let options = defaults()
        .crc(dice.one_in(2))
        .markers(dice.one_in(3))
        .rtr([dice.pick(&[Rtr::Read, Rtr::Write, Rtr::Send])])
        .read_depths(dice.pick(&[1, 32]), dice.pick(&[1, 32]))
        .fpdu_size(dice.pick(&[None, Some(200)]));
    endpoint::join_at(listener, &sides[0].end.qp, &options, &sides[1].end.qp);

    let mut calm = sides.iter().all(|side| !side.plan.trespasses());
    while sides.iter().any(|side| side.posted < side.plan.steps.len()) {
        let index = dice.range(0..=1);
        let [side, peer] = sides.get_disjoint_mut([index, 1 - index]).unwrap();
        match dice.range(0..=63) {
            0..44 => {
                let steps = side.plan.steps.iter().zip(0..).skip(side.posted).take(dice.range(1..=3));
                let mut list: Vec<_> = steps.map(|(step, id)| request(dice, id, step, side, peer)).collect();
                side.posted += list.len();
                match list.len() {
                    1 => side.end.post(list.remove(0)),
                    _ => side.end.qp.post_send_list(list).unwrap(),
                }
            }
            44..60 => _ = side.end.cq.poll_into(&mut side.completions, dice.range(1..=9)),
            60 => {
                assert!(side.end.qp.post_send(SendRequest::read(0, "read-only", peer.open.remote())).is_err())
            }
            upset => {
                calm = false;
                match upset {
                    61 => side.end.qp.disconnect(),
                    62 => side.end.qp.abort(),
                    _ => side.open.revoke(),
                }
            }
        }
    }

    let due = [0, 1].map(|index| sides[index].posted + sides[1 - index].plan.messages().count());
    for (side, due) in sides.iter_mut().zip(due).filter(|_| calm) {
        while side.completions.len() < due {
            side.completions.push(side.end.next().ok().unwrap());
        }
    }
    sides[dice.range(0..=1)].end.qp.disconnect();
    for (side, due) in sides.iter_mut().zip(due) {
        let closed = finish(side.end.qp.closed());
        assert!(!matches!(closed, Err(Error::TimedOut(_))) && (closed.is_ok() || !calm), "{closed:?}");
        side.end.cq.poll_into(&mut side.completions, usize::MAX);
        assert_eq!((side.completions.len(), side.end.qp.send_room()), (due, 256));
    }
    for index in 0..2 {
        let (side, peer) = (&sides[index], &sides[1 - index]);
        assert!(peer.open.with(|memory| if calm {
            memory == side.plan.last()
        } else {
            side.plan.explains(memory)
        }));
    }
    let completions = sides.each_mut().map(|side| std::mem::take(&mut side.completions));
    for (index, completions) in completions.into_iter().enumerate() {
        let (sent, received): (Vec<_>, Vec<_>) =
            completions.into_iter().partition(|completion| completion.id < RECEIVE);
        judge(sent, 0, sides[index].plan.steps.iter());
        judge(received, RECEIVE, sides[1 - index].plan.messages());
    }
}

fn judge<'a>(completions: Vec<Completion>, first_id: u64, steps: impl Iterator<Item = &'a Step>) {
    assert!(completions.is_sorted_by_key(|completion| completion.result.is_err()));
    for ((completion, step), id) in completions.into_iter().zip(steps).zip(first_id..) {
        assert_eq!(completion.id, id);
        match completion.kind {
            _ if completion.result.is_err() => {}
            CompletionKind::RecvImmediate => assert_eq!(completion.immediate, step.immediate()),
            _ => assert!(completion.into_data() == step.data, "{:?} has wrong data", step.action),
        }
    }
}

fn buffer(dice: &mut Dice<'_>, end: &Endpoint, bytes: Vec<u8>) -> Buffer {
    match dice.range(0..=3) {
        0 => Buffer::inline(&bytes),
        1 => Buffer::list(bytes.chunks(1 + bytes.len() / 5).map(|part| part.to_vec().into())),
        2 => end.pd.register(bytes, rnic_sim::Access::LOCAL).unwrap().slice(..).unwrap(),
        _ => bytes.into(),
    }
}

fn request(dice: &mut Dice<'_>, id: u64, step: &Step, side: &Side, peer: &Side) -> SendRequest {
    let data =
        buffer(dice, &side.end, if step.fetches() { vec![0; step.data.len()] } else { step.data.clone() });
    let address = |at: usize| peer.open.remote() + at as u64;
    let request = match step.action {
        Action::Send { invalidate: true, .. } => {
            SendRequest::send_with_invalidate(id, data, peer.disposable.stag())
        }
        Action::Send { solicited: true, .. } => SendRequest::send(id, data).solicited(),
        Action::Send { .. } => SendRequest::send(id, data),
        Action::Write { at, immediate: Some(value) } => {
            SendRequest::write_with_immediate(id, data, address(at), value)
        }
        Action::Write { at, .. } => SendRequest::write(id, data, address(at)),
        Action::Immediate(value) => SendRequest::immediate(id, value),
        Action::Read { at } => SendRequest::read(id, data, address(at)),
        Action::Atomic { at, operation } => SendRequest::atomic_into(id, data, address(at), operation),
        Action::Trespass => SendRequest::write(id, data, address(peer.open.len() - 8)),
    };
    if step.fence { request.fence() } else { request }
}
